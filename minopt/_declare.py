"""How minopt's own rules and wrappers declare themselves.

These are `@optimizer` and `@wrapper` with private options: a kind for each argument, which
holds its range, and a name under which pickles and configs find the maker.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ._base import checks
from ._lift.decorators import maker_of, tried, wrapper
from ._lift.rule import ArrayRule
from ._lift.triple import Optimizer
from ._lift.wrapper import TreeRule
from ._recipes.hyperparams import Hyperparam, LeafOption
from ._recipes.recipe import Kind, Recipe, built_in
from ._recipes.stage import Stage

Decorator = Callable[[Callable[..., Any]], Callable[..., Optimizer]]

RATE = Hyperparam(always_input=True)
NUMBER = Hyperparam()
FRACTION = Hyperparam(check=checks.check_fraction)
NONNEGATIVE = Hyperparam(check=checks.check_nonnegative)
FLAG = Kind(check=checks.as_flag)
DTYPE = Kind(check=checks.as_dtype_name, optional=True)
COUNT = Kind(check=checks.check_count)
MASK = LeafOption(entry=lambda name, entry, shape: checks.as_flag(**{name: entry}))
by_leaf = functools.partial(dataclasses.replace, varies_by="leaf")
for_tree = functools.partial(dataclasses.replace, varies_by="nothing")


def own_wrapper(arguments: Mapping[str, Kind], **keywords: Any) -> Decorator:
    """`@wrapper(elementwise=True)`."""
    return lambda function: built_in(wrapper(elementwise=True, **keywords)(function, **arguments))


def own_rule(
    slots: tuple[str, ...], arguments: Mapping[str, Kind], prepare: Any = dict, **options: Any
) -> Decorator:
    """`@optimizer`, elementwise by default. `options` are those of `ArrayRule`."""
    options = {"elementwise": True} | options

    def lift(template: Recipe) -> Stage:
        return ArrayRule(template, slots, **options).stage()

    return lambda function: built_in(
        maker_of(function, lift, tried, kinds=arguments, prepare=prepare)
    )


def own_tree_rule(
    slots: tuple[str, ...], arguments: Mapping[str, Kind], prepare: Any = dict, **options: Any
) -> Decorator:
    """`@optimizer(whole_tree=True, elementwise=True)`."""
    return own_stage(
        arguments, lambda t: TreeRule(t, slots, True, **options).stage(), prepare=prepare
    )


def own_stage(arguments: Mapping[str, Kind], lift: Any = Recipe.call, **traits: Any) -> Decorator:
    """For a maker of stages, which decides what buffers there are and who gets them."""
    return lambda function: built_in(maker_of(function, lift, kinds=arguments, **traits))
