"""Splits a recipe into a static template and the inputs of its compiled update.

The template is the recipe with a placeholder for each value that must not be compiled in. For
`adam(cosine_decay(0.1, 100), b1=0.8)` it is, in effect, `adam(<input 0>, b1=0.8)`. Before each
update, `SplitRecipe.inputs` calls the schedule, outside minopt's `jit`, and its value becomes input
0. So a schedule may be any Python function, and a new one compiles nothing. Inside `jit`,
`MakerArguments` puts the inputs in place of the placeholders.

`SplitRecipe._split` decides what each kind of argument becomes in the template.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import is_traced
from .._numerics.checks import as_python_scalar, as_scalar, check_number, step_as_int32
from .._numerics.paths import is_function
from .._numerics.types import Scalar, Step
from .._state.counts import time_of
from .._state.node import Node
from .kinds import Hyperparam, LeafOption, RandomSeed, factors_of
from .recipe import BUILT_IN, Recipe, TreeFunction, Wrapped, same_value


@dataclasses.dataclass(frozen=True)
class InputPlaceholder:
    """Stands in a template for the input at this position in the list of inputs."""

    index: int


class HyperparamPlaceholder(NamedTuple):
    """Stands in a template for a hyperparameter that is not a static number.

    Its value is the product of `common`, the adjustables, the trees and the givens.
    """

    common: InputPlaceholder | float  # The product of its numbers and schedules, or 1.0 if none.
    adjustables: tuple[str, ...]  # The names of values in the state.
    trees: tuple[Any, ...]  # What was passed to `per_leaf`, with placeholders for arrays.
    givens: tuple[str, ...]  # The names of keywords of `opt_update`.


class SeedPlaceholder(NamedTuple):
    """Stands in a template for a seed."""

    seed: InputPlaceholder
    ordinal: int  # How many seeds come before it in the recipe, so equal seeds give other keys.


def given_names(template: Recipe, only_rates: bool = False) -> list[str]:
    """Returns the sorted names of the `given` values in a template and in those that it wraps.

    With `only_rates`, it leaves out those that are no factor of a step size.
    """
    names: set[str] = set()
    for part in template.walk():
        for name, value in part.arguments.items():
            is_rate = getattr(part.maker.kind(name), "always_input", False)
            if isinstance(value, HyperparamPlaceholder) and (is_rate or not only_rates):
                names.update(value.givens)
    return sorted(names)


class _Clock(NamedTuple):
    """The clock of a wrapper such as `accumulate`, which schedules inside it read for `i`."""

    path: tuple[str, ...]  # The labels that lead to the wrapper's node.
    wrapper: Recipe
    outer: "Clock"


Clock = _Clock | None  # None stands for the `i` of `opt_update`.


def period_of(wrapper: Recipe) -> Any:
    """Returns the calls for each tick of a wrapper's clock: a number, a hyperparameter or None."""
    period = wrapper.maker.roles.period
    return as_python_scalar(wrapper.arguments[period]) if isinstance(period, str) else period


def step_inside(wrapper: Recipe, time: Step, outer_step: Step) -> Step:
    """Returns the step that schedules read inside a wrapper whose clock shows this `time`.

    The clock of `guarded` only limits the step. Any other replaces it, so the kit has no keyword.
    """
    if outer_step is None or wrapper.maker.public is not BUILT_IN["guarded"]:
        return time
    if not (is_traced(time) or is_traced(outer_step)):
        return min(as_python_scalar(time), as_python_scalar(outer_step))
    with jax.numpy_dtype_promotion("standard"):
        is_whole = jnp.issubdtype(jnp.result_type(outer_step), jnp.integer)
        return jnp.minimum(time, step_as_int32(outer_step) if is_whole else outer_step)


class _ScheduledInput(NamedTuple):
    """An input of the compiled update that is a product of schedules, and perhaps a constant."""

    name: str  # The argument's name, for errors.
    check: Any
    scale: Scalar  # The product of the constant factors, or None if there are none.
    schedules: tuple[Any, ...]
    clock: Clock

    def value_at(self, step: Step) -> Scalar:
        """Returns the product at this step. Its range is checked unless it is a JAX array."""
        value = self.scale
        for schedule in self.schedules:
            try:
                factor = schedule(step)
            except AttributeError:  # It is written for an array, which is all that optax passes.
                if not isinstance(step, int | float):
                    raise
                factor = schedule(jnp.asarray(step))
            if type(factor) is not float:
                factor = as_scalar(f"the value of the schedule {self.name}", factor)
            value = factor if value is None else value * factor
        if type(value) is not float and isinstance(value, jax.Array):
            return value  # To check it, we would have to wait for the device.
        self.check(**{self.name: value})
        return float(value)


def _read_clock(clock: Clock, i: Step, node: Node) -> Step:
    """Returns the step at which to call a schedule: `i`, or what the clocks in `node` make it."""
    if clock is None:
        return i
    outer_step = _read_clock(clock.outer, i, node)
    for label in clock.path:
        node = node.children.get(label, node)
    # Another optimizer's state may lack the counter. The update then raises a better error.
    stored, wrapper = node.counters.get(clock.wrapper.maker.roles.clock or "", 0), clock.wrapper
    return step_inside(wrapper, time_of(stored, outer_step, period_of(wrapper)), outer_step)


class SplitRecipe:
    """A recipe, split into its static template and what it takes to compute the inputs."""

    def __init__(self, recipe: Recipe) -> None:
        # All the inputs, with NaN for those that come from schedules. `get_params` uses these.
        self.constant_inputs: list[Any] = []
        self.adjustables: dict[str, Scalar] = {}  # The initial value of each, by name.
        self._scheduled: dict[int, _ScheduledInput] = {}  # By position among the inputs.
        self._seed_count = 0
        self.template = self._split(recipe, path=(), clock=None)
        self.givens = given_names(self.template)

    def inputs(self, i: Step, node: Node) -> list[Any]:
        """Returns the inputs for the update of `node` at step `i`. This calls the schedules."""
        inputs = self.constant_inputs.copy()
        for index, scheduled in self._scheduled.items():
            inputs[index] = scheduled.value_at(_read_clock(scheduled.clock, i, node))
        return inputs

    def inputs_for_init(self) -> list[Any]:
        """Returns the inputs at step 0, with NaN for a schedule such as `1 / i`, which has none."""
        inputs = self.constant_inputs.copy()
        for index, scheduled in self._scheduled.items():
            with contextlib.suppress(ArithmeticError, LookupError, ValueError):
                inputs[index] = scheduled.value_at(0)
        return inputs

    def _split(self, recipe: Recipe, path: tuple[str, ...], clock: Clock) -> Recipe:
        """Returns the template of a recipe and of all that it wraps, and records their inputs.

        Args:
            path: the labels that lead from the outermost node to this recipe's node.
            clock: the clock of the nearest wrapper around it that has one.
        """
        maker, arguments = recipe.maker, {}
        if maker.bare:
            return recipe
        if maker.roles.clock:
            clock = _Clock(path, recipe, clock)
        split_inner = functools.partial(self._split, clock=clock)
        for name, value in maker.prepare(recipe.arguments).items():
            kind = maker.kind(name)
            if name == maker.roles.period:  # The stage must know a constant for one, too.
                value = period_of(recipe)
            if value is not None and value is not recipe.arguments[name]:  # `prepare` changed it.
                value = maker.accept(name, value)
            if isinstance(kind, Wrapped) and kind.by_label:
                value = {k: split_inner(x, (*path, str(k))) for k, x in value.items()}
            elif isinstance(kind, Wrapped) and value is not None:
                label = name if name in recipe.inner else ""
                value = split_inner(value, (*path, label) if maker.has_node else path)
            elif isinstance(kind, Hyperparam) and value is not None:
                value = self._split_hyperparam(name, kind, value, clock)
            elif isinstance(kind, RandomSeed) and value is not None:
                seed = self._add_input(value if is_traced(value) else np.uint32(value))
                value = SeedPlaceholder(seed, self._seed_count)
                self._seed_count += 1
            elif not isinstance(kind, LeafOption):  # An option stays static, arrays and all.
                value = jax.tree.map(self._add_input_if_array, value)
            arguments[name] = value
        return Recipe(maker, arguments)

    def _add_input(self, value: Any) -> InputPlaceholder:
        """Appends a value to the inputs, and returns the placeholder that stands for it."""
        self.constant_inputs.append(value)
        return InputPlaceholder(len(self.constant_inputs) - 1)

    def _add_input_if_array(self, value: Any) -> Any:
        """Makes an array an input and returns its placeholder. Anything else stays static."""
        return self._add_input(value) if isinstance(value, jax.Array | np.ndarray) else value

    def _split_hyperparam(self, name: str, kind: Hyperparam, value: Any, clock: Clock) -> Any:
        """Returns a hyperparameter's form in the template: a static number or a placeholder.

        It also records the hyperparameter's inputs, schedules and adjustables.
        """
        if isinstance(value, int | float) and not kind.always_input:
            return value
        numbers, schedules, adjustables, trees, givens = factors_of(value)
        for label, initial in adjustables:
            known = self.adjustables.setdefault(label, initial)
            if not same_value(known, initial):
                raise ValueError(f"the adjustable {label!r} starts at both {known} and {initial}")
        scale = functools.reduce(operator.mul, numbers) if numbers else None
        common: InputPlaceholder | float = 1.0
        if schedules:
            # `inputs` overwrites the NaN. `get_params` has no step, so there a rule gets the NaN.
            common = self._add_input(math.nan)
            # The kind's range holds only for the whole product.
            check = check_number if adjustables or trees or givens else kind.check
            self._scheduled[common.index] = _ScheduledInput(name, check, scale, schedules, clock)
        elif numbers:
            common = self._add_input(float(scale) if isinstance(scale, int) else scale)
        trees = tuple(
            tree if is_function(tree) else jax.tree.map(self._add_input_if_array, tree)
            for tree in trees
        )
        adjustable_names = tuple(label for label, _ in adjustables)
        return HyperparamPlaceholder(common, adjustable_names, trees, givens)


def cache_key(value: Any) -> Any:
    """Returns a hashable key for a template. Templates with equal keys can share compiled code.

    It raises `LookupError` if the template holds anything but plain data, since a user's function
    or object, or a maker that is not `pure`, may read something that changes between traces.
    """
    if isinstance(value, TreeFunction):
        return cache_key(value._recipe)
    if value is None or value is ... or type(value) in (bool, int, float, str, InputPlaceholder):
        return type(value), value
    if type(value) in (list, tuple, HyperparamPlaceholder, SeedPlaceholder):
        return type(value), *map(cache_key, value)
    if type(value) is dict:
        return dict, *map(cache_key, value.items())
    if type(value) is functools.partial:
        return functools.partial, cache_key((value.func, value.args, value.keywords))
    if isinstance(value, Recipe) and value.maker.pure:
        return value.maker, cache_key(value.arguments)
    if BUILT_IN.get(getattr(value, "__name__", "")) is value:  # minopt's own functions are pure.
        return value
    raise LookupError
