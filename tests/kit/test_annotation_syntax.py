"""Annotations as newer versions of Python allow them. `make test-newest` runs what it can."""

import functools
import sys

import pytest
from catalog import path

import minopt
from minopt import kit

SOURCE = """
{prelude}
@{decorator}
def rule(size: {annotation}):
    return lambda x: x, lambda i, g, x: x - size * g, lambda x: x
"""


def defined(source):
    names = {"minopt": minopt, "kit": kit, "__name__": "theirs"}
    exec("from typing import Annotated\n" + source, names)
    return names


def rule_with(annotation, prelude="", decorator="minopt.optimizer"):
    return defined(SOURCE.format(**locals()))["rule"]


if sys.version_info >= (3, 12):

    @pytest.mark.parametrize(
        ("prelude", "annotation"),
        [
            ("type B = kit.Fraction", "B"),
            ("type B = kit.Fraction", "'B'"),
            ("type B = kit.Fraction", "B | None"),
            ("type B = kit.Fraction | None", "B"),
            ("type A = kit.Fraction\ntype B = A", "Annotated[B, kit.Argument(reported=False)]"),
            ("type B = kit.Fraction", "kit.PerLeaf[B]"),
            ("type Maybe[T] = T | None", "Maybe[kit.Fraction]"),
        ],
    )
    def test_a_type_statement_names_a_kind(prelude, annotation):
        rule = rule_with(annotation, prelude)
        assert path(rule(lambda i: i / 4), 0.0, [1.0] * 2) == [0, -0.25]
        with pytest.raises(ValueError, match=r"size must be a number in \[0, 1\)"):
            rule(1.0)

    @pytest.mark.parametrize("prelude", ["type T = float | list[T] | T", "type T = Undefined"])
    def test_another_type_statement_declares_nothing(prelude):
        assert path(rule_with("T", prelude)(0.5), 0.0, [1.0]) == [-0.5]


if sys.version_info >= (3, 14):

    @pytest.mark.parametrize("annotation", ["Undefined", "Undefined | None", "list[Undefined]"])
    def test_a_bare_rules_annotation_may_be_undefined(annotation):
        assert path(rule_with(annotation)(0.5), 0.0, [1.0]) == [-0.5]

    def test_a_wrappers_or_a_partials_annotation_may_be_undefined():
        names = defined("""
@kit.wrapper
def scaled(inner: kit.Inner, factor: kit.Number) -> Undefined:
    update = lambda i, g, state, own: (inner.update(i, factor * g, state), own)
    return lambda x: (inner.init(x), {}), update

def rate(i: Undefined, scale: Undefined):
    return scale
""")
        opt = names["scaled"](minopt.sgd(functools.partial(names["rate"], scale=2.0)), lambda i: 3)
        assert path(opt, 0.0, [1.0]) == [-6]
        inner = minopt.sgd(functools.partial(names["rate"], scale=2.0))
        assert minopt.from_config(minopt.get_config(inner), {"rate": names["rate"]}) == inner

    def test_an_undefined_kind_is_reported():
        with pytest.raises(TypeError, match="size of rule cannot be evaluated"):
            rule_with("Fraction", decorator="kit.optimizer(elementwise=True)")
