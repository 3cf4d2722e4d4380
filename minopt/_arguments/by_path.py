"""`by_path`, which gives each parameter a value by matching regular expressions on its path."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import jax

from .._numerics.checks import as_flag, describe
from .._numerics.paths import simple_paths
from .._numerics.types import Params
from .recipe import Kind, Maker, Recipe, TreeFunction

P = ParamSpec("P")


def _as_ordered_pairs(patterns: Any) -> list[list[Any]]:
    """Returns the patterns as a list of `[pattern, value]`, whose order JSON cannot change."""
    pairs = list(patterns.items()) if isinstance(patterns, Mapping) else patterns
    is_sequence = isinstance(pairs, list | tuple)
    if not (is_sequence and all(isinstance(x, list | tuple) and len(x) == 2 for x in pairs)):
        raise TypeError(
            f"patterns must map regular expressions to values, got {describe(patterns)}"
        )
    for pattern, _ in pairs:
        if not isinstance(pattern, str):
            raise TypeError(f"each of the patterns must be a string, got {describe(pattern)}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r} is no regular expression: {error}") from None
    return [list(pair) for pair in pairs]


def _tree_function_maker(function: Callable[P, Any]) -> Callable[P, Callable[[Params], Any]]:
    """Returns the public maker, whose results compare, pickle and have configs by its arguments."""

    def to_value(recipe: Recipe) -> TreeFunction:
        # Configs and pickles hold `strict` only if it is False, so the others stay as they were.
        arguments = {k: x for k, x in recipe.arguments.items() if k != "strict" or not x}
        return TreeFunction(Recipe(recipe.maker, arguments))

    kinds = {"patterns": Kind(check=_as_ordered_pairs), "strict": Kind(check=as_flag)}
    return Maker(function, Recipe.call, to_value, kinds, returns="function", pure=True).public


def alternatives(pattern: str) -> list[str]:
    """Returns the parts of a regular expression between each `|` that is not inside brackets."""
    parts: list[str] = []
    pending: list[str] = []
    for piece in pattern.split("|"):
        pending.append(piece)
        with contextlib.suppress(re.error):  # Then this `|` is inside brackets, or is escaped.
            parts.append(re.compile("|".join(pending)).pattern)
            pending = []
    return parts


def _examples(paths: Sequence[str]) -> str:
    """Returns a few of the paths, spread over the whole list, for an error message."""
    return ", ".join(map(repr, paths[:: -(-len(paths) // 5)]))


@_tree_function_maker
def by_path(patterns: Any, *, default: Any = ..., strict: bool = True) -> Callable[[Params], Any]:
    """A function from the parameters to a tree, for a mask, `labels`, `axes` or `per_leaf`.

    A path is spelled `encoder/layers/0/kernel`, for dicts, lists, dataclasses and Flax's states
    alike. A pattern that decides no leaf is a `ValueError`, and so is an alternative of a plain
    `a|b` that matches none. Write `(?:a|b)` if some may be absent.

    Args:
        patterns: maps regular expressions to values. Each leaf gets the value of the first one
            that is found anywhere in its path.
        default: the value of the other leaves. Without it, every leaf must match a pattern.
        strict: if False, a pattern may decide no leaf, so that it serves several models.

    >>> decays = minopt.by_path({"bias$": False, "^embed/": False}, default=True)
    >>> decays({"embed": {"table": 1.0}, "layers": [{"bias": 1.0, "kernel": 1.0}]})
    {'embed': {'table': False}, 'layers': [{'bias': False, 'kernel': True}]}
    """
    expressions = [re.compile(pattern) for pattern, _ in patterns]
    parts = [
        (re.compile(part, expression.flags), expression.pattern)
        for expression in expressions
        for part in alternatives(expression.pattern)
    ]

    def select(params: Params) -> Any:
        tree_def = jax.tree.structure(params)
        paths = simple_paths(tree_def)
        choices = [
            next((n for n, found in enumerate(expressions) if found.search(path)), None)
            for path in paths
        ]
        # optax probes a transformation with a tree that has no leaves.
        if strict and paths and (unused := set(range(len(patterns))) - set(choices)):
            expression = expressions[min(unused)]
            is_shadowed = any(map(expression.search, paths))
            reason = "earlier patterns take all that it matches" if is_shadowed else "none matches"
            raise ValueError(
                f"the pattern '{expression.pattern}' of by_path decides no leaf, since {reason}. "
                f"The paths are like {_examples(paths)}. If that is meant, pass strict=False"
            )
        for part, whole in parts if strict and paths else ():
            if not any(map(part.search, paths)):
                raise ValueError(
                    f"'{part.pattern}', in the pattern '{whole}' of by_path, matches no leaf. The "
                    f"paths are like {_examples(paths)}. If it may be absent, write '(?:{whole})' "
                    "or pass strict=False"
                )
        if default is ... and None in choices:
            undecided = [path for path, n in zip(paths, choices, strict=True) if n is None]
            raise ValueError(
                f"no pattern of by_path matches {_examples(undecided)}: add one, or give a default"
            )
        return tree_def.unflatten(default if n is None else patterns[n][1] for n in choices)

    return select
