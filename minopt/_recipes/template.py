"""Splits a recipe into a static template and the inputs of its compiled update.

Schedules are read out here, so they may be any Python function, and compile nothing.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base import workarounds
from .._base.arrays import is_traced
from .._base.checks import as_scalar, check_number
from .._base.paths import is_function
from .._base.types import Scalar, Step
from .._state.node import Node
from .kinds import Hyperparam, LeafOption, RandomSeed, factors_of
from .recipe import BUILT_IN, Recipe, Wrapped

STAND_IN_VALUE = 0.5  # Stands for a schedule's value where nothing uses it. It is in every range.


@dataclasses.dataclass(frozen=True)
class InputPlaceholder:
    """Stands in a template for the input at this position."""

    index: int


class HyperparamPlaceholder(NamedTuple):
    """Stands in a template for a hyperparameter that is no static number."""

    common: InputPlaceholder | float  # The product of its numbers and schedules.
    adjustables: tuple[str, ...]
    trees: tuple[Any, ...]
    givens: tuple[str, ...]
    schedule: Any  # What the user passed, if the maker is to get a schedule.


class SeedPlaceholder(NamedTuple):
    """Stands in a template for a seed."""

    seed: InputPlaceholder
    place: int  # How many seeds come before it in the recipe.
    replica_axes: tuple[Any, ...]  # The `axis_name` of each wrapper around it, as `all_reduce`'s.


def given_names(template: Recipe) -> list[str]:
    """The names that each update of this template must be given."""
    own = [
        name
        for x in template.arguments.values()
        if isinstance(x, HyperparamPlaceholder)
        for name in x.givens
    ]
    return sorted({*own, *(name for x in template.inner.values() for name in given_names(x))})


# The labels that lead to a node and the name of its counter, or None for the step `i`.
Clock = tuple[tuple[str, ...], str] | None


class _Reader(NamedTuple):
    """Computes one input from its schedules."""

    name: str
    check: Any
    scale: Scalar
    schedules: tuple[Any, ...]
    clock: Clock
    as_schedule: bool  # The maker calls the schedule itself in `init`.

    def read(self, step: Step) -> Scalar:
        value = self.scale
        for schedule in self.schedules:
            factor = schedule(step)
            if type(factor) is not float:
                factor = as_scalar(f"the value of the schedule {self.name}", factor)
            value = factor if value is None else value * factor
        if type(value) is not float and isinstance(value, jax.Array):
            return value  # Looking at one would wait for the device.
        self.check(**{self.name: value})
        return float(value)


def _time(clock: Clock, i: Step, node: Node) -> Step:
    if clock is None:
        return i
    for label in clock[0]:
        node = node.children.get(label, node)
    # Another optimizer's state may lack the counter; the update then says so.
    count = node.counters.get(clock[1], 0)
    return count if is_traced(count) else int(count)  # A Python int cannot overflow.


class SplitRecipe:
    """A recipe's template, and all that it takes to compute the inputs."""

    def __init__(self, recipe: Recipe) -> None:
        self.constant_inputs: list[Any] = []  # The inputs, with no schedule read.
        self.adjustables: dict[str, Scalar] = {}
        self._readers: dict[int, _Reader] = {}
        self._seeds = 0
        self.template = self._split(recipe, (), None, ())
        self.givens = given_names(self.template)

    def inputs(self, i: Step, node: Node) -> list[Any]:
        """The inputs of the update that follows this node."""
        inputs = self.constant_inputs.copy()
        for index, reader in self._readers.items():
            inputs[index] = reader.read(_time(reader.clock, i, node))
        return inputs

    def stand_in_inputs(self) -> list[Any]:
        """Returns the inputs with a harmless number in place of each schedule's value."""
        return [
            STAND_IN_VALUE if n in self._readers else value
            for n, value in enumerate(self.constant_inputs)
        ]

    def inputs_for_init(self, init: Callable[[list[Any]], Any]) -> list[Any]:
        """The inputs of `init`. A schedule need not be defined at 0 unless `init` uses it."""

        def filled(values: dict[int, Any]) -> list[Any]:
            return [values.get(n, value) for n, value in enumerate(self.stand_in_inputs())]

        scheduled = {
            n: STAND_IN_VALUE for n, reader in self._readers.items() if not reader.as_schedule
        }
        # An `init` that cannot be traced may use them in Python. If it is at fault, it fails again.
        with contextlib.suppress(Exception):
            if not scheduled or not workarounds.depends_on(lambda x: init(filled(x)), scheduled):
                return filled({})
        return filled({n: self._readers[n].read(0) for n in scheduled})

    def _split(
        self, recipe: Recipe, path: tuple[str, ...], clock: Clock, replica_axes: tuple[Any, ...]
    ) -> Recipe:
        maker, arguments = recipe.maker, {}
        if maker.bare:
            return recipe
        clock = (path, maker.roles.clock) if maker.roles.clock else clock
        if recipe.inner:
            replica_axes += tuple(jax.tree.leaves(recipe.arguments.get("axis_name")))
        split_inner = functools.partial(self._split, clock=clock, replica_axes=replica_axes)
        for name, value in maker.prepare(recipe.arguments).items():
            kind = maker.kind(name, value)
            if value is not None and value is not recipe.arguments[name]:
                value = maker.accept(name, value)
            if isinstance(kind, Wrapped) and kind.by_label:
                value = {k: split_inner(x, (*path, str(k))) for k, x in value.items()}
            elif isinstance(kind, Wrapped) and value is not None:
                label = name if name in recipe.inner else ""
                value = split_inner(value, (*path, label) if maker.has_node else path)
            elif isinstance(kind, Hyperparam) and value is not None:
                value = self._hyperparam(name, kind, value, clock)
            elif isinstance(kind, RandomSeed) and value is not None:
                seed = self._input(value if is_traced(value) else np.uint32(value))
                value, self._seeds = (
                    SeedPlaceholder(seed, self._seeds, replica_axes),
                    self._seeds + 1,
                )
            elif not isinstance(kind, LeafOption):
                value = jax.tree.map(self._if_array, value)
            arguments[name] = value
        return Recipe(maker, arguments)

    def _if_array(self, value: Any) -> Any:
        return self._input(value) if isinstance(value, jax.Array | np.ndarray) else value

    def _input(self, value: Any) -> InputPlaceholder:
        self.constant_inputs.append(value)
        return InputPlaceholder(len(self.constant_inputs) - 1)

    def _hyperparam(self, name: str, kind: Hyperparam, value: Any, clock: Clock) -> Any:
        if isinstance(value, int | float) and not kind.always_input:
            return value
        numbers, schedules, adjustables, trees, givens = factors_of(value)
        for label, first in adjustables:
            known = self.adjustables.setdefault(label, first)
            if known is not first and (is_traced(known) or is_traced(first) or known != first):
                raise ValueError(f"the adjustable {label!r} starts at both {known} and {first}")
        scale = functools.reduce(operator.mul, numbers) if numbers else None
        common: InputPlaceholder | float = 1.0
        if schedules:
            # `get_params` has no step, so there a rule must not trust the value.
            common = self._input(math.nan)
            check = check_number if adjustables or trees or givens else kind.check
            reader = _Reader(name, check, scale, schedules, clock, kind.as_schedule)
            self._readers[common.index] = reader
        elif numbers:
            common = self._input(float(scale) if isinstance(scale, int) else scale)
        trees = tuple(t if is_function(t) else jax.tree.map(self._if_array, t) for t in trees)
        schedule = value if kind.as_schedule and callable(value) else None
        return HyperparamPlaceholder(
            common, tuple(label for label, _ in adjustables), trees, givens, schedule
        )


def cache_key(value: Any) -> Any:
    """Equal for templates that compile alike, provided that they hold only plain data.

    A function, an object or a maker that is not pure may read something that changes, so it
    raises a `LookupError`.
    """
    if value is None or type(value) in (bool, int, float, str, InputPlaceholder):
        return type(value), value
    if type(value) in (list, tuple, HyperparamPlaceholder, SeedPlaceholder):
        return type(value), *map(cache_key, value)
    if type(value) is dict:
        return dict, *map(cache_key, value.items())
    if type(value) is functools.partial:
        return functools.partial, cache_key((value.func, value.args, value.keywords))
    if isinstance(value, Recipe) and value.maker.pure:
        return value.maker, cache_key(value.arguments)
    if BUILT_IN.get(getattr(value, "__name__", "")) is value:  # A config holds it by name alone.
        return value
    raise LookupError
