"""Step-size schedules: functions of the step, or of an array of steps.

With Python or NumPy inputs they compute on the host and return Python floats.
"""

import itertools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from ._base.arrays import is_traced
from ._base.checks import (
    as_flag,
    check_nonnegative,
    check_number,
    check_positive,
    describe,
    is_real,
    require_step,
    step_as_float,
    widen_step,
)
from ._base.types import Scalar, Schedule, Step, StepSize
from ._recipes.kinds import Product
from ._recipes.recipe import Maker, Recipe, RecipeValue

P = ParamSpec("P")

# NumPy for one Python number. Without jit, NumPy's own calls would add half to a small step.
_SCALAR = types.SimpleNamespace(
    pi=math.pi,
    sin=math.sin,
    maximum=max,
    where=lambda condition, a, b: a if condition else b,
    power=np.power,
    sum=np.sum,
    asarray=np.asarray,
)


class _Schedule(RecipeValue):
    """A function of the step."""

    def __call__(self, i: Step) -> Scalar:
        value = self._built(i)
        on_host = isinstance(value, np.ndarray | np.generic) and value.ndim == 0
        return value.item() if on_host else value  # A Python float promotes nothing.


def _schedule(function: Callable[P, Callable[[Any, Step], Scalar]]) -> Callable[P, Schedule]:
    """Makes schedules from a maker of formulas, which get `numpy` or `jax.numpy` first."""

    def build(recipe: Recipe) -> Schedule:
        for x in jax.tree.leaves(recipe.arguments):
            if isinstance(x, Product):
                x.require_schedule()
        formula, on_device = recipe.call(), _on_device(recipe.arguments)

        def schedule(i: Step) -> Scalar:
            if not on_device and type(i) is int:
                return formula(_SCALAR, i)
            if not on_device and not isinstance(i, jax.Array):
                return formula(np, widen_step(i))
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return formula(jnp, widen_step(i))

        return schedule

    return Maker(function, build, _Schedule, returns="Schedule").public


def _on_device(tree: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def make_schedule(scalar_or_schedule: StepSize) -> Schedule:
    """`scalar_or_schedule` as it is if it is callable, else as a constant schedule.

    >>> minopt.make_schedule(0.5)(7)
    0.5
    """
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if not is_real(scalar_or_schedule) or np.ndim(scalar_or_schedule) != 0:
        raise TypeError(
            f"step_size must be a number or a schedule, got {describe(scalar_or_schedule)}"
        )
    return constant(scalar_or_schedule)


@_schedule
def constant(step_size: Scalar) -> Any:
    """`step_size` at every step.

    >>> minopt.constant(0.5)(7)
    0.5
    """
    check_number(step_size=step_size)
    return lambda xp, i: step_size


@_schedule
def exponential_decay(step_size: Scalar, decay_steps: Scalar, decay_rate: Scalar) -> Any:
    """`step_size · decay_rate^(i / decay_steps)`.

    >>> minopt.exponential_decay(1.0, 10, 0.5)(20)
    0.25
    """
    check_number(step_size=step_size)
    check_positive(decay_steps=decay_steps)
    check_nonnegative(decay_rate=decay_rate)
    return lambda xp, i: step_size * xp.power(decay_rate, step_as_float(i) / decay_steps)


@_schedule
def inverse_time_decay(
    step_size: Scalar, decay_steps: Scalar, decay_rate: Scalar, staircase: bool = False
) -> Any:
    """`step_size / (1 + decay_rate · i / decay_steps)`; `staircase` floors the quotient.

    >>> minopt.inverse_time_decay(1.0, 10, 1.0)(30)
    0.25
    """
    check_number(step_size=step_size, decay_rate=decay_rate)
    check_positive(decay_steps=decay_steps)
    as_flag(staircase=staircase)

    def formula(xp: Any, i: Step) -> Scalar:
        # Compiled, a division becomes a product, which can land just under a stair.
        periods = step_as_float(i) // decay_steps if staircase else step_as_float(i) / decay_steps
        return step_size / (1 + decay_rate * periods)

    return formula


def _left(xp: Any, i: Step, steps: Scalar) -> Scalar:
    """The share of `steps` that is still to come: from 1 down to exactly 0."""
    return xp.maximum(steps - step_as_float(i), 0) / steps


@_schedule
def polynomial_decay(
    step_size: Scalar, decay_steps: Scalar, final_step_size: Scalar, power: Scalar = 1.0
) -> Any:
    """From `step_size` to `final_step_size` as `(1 - i / decay_steps)^power`, then flat.

    >>> minopt.polynomial_decay(1.0, 10, 0.5)(5)
    0.75
    """
    check_number(step_size=step_size, final_step_size=final_step_size)
    check_positive(decay_steps=decay_steps)
    check_nonnegative(power=power)

    def formula(xp: Any, i: Step) -> Scalar:
        left = _left(xp, i, decay_steps)
        # The slope of a root at 0 is infinite, which would make derivatives NaN.
        share = xp.where(left > 0, xp.where(left > 0, left, 1) ** power, 1.0 * (power == 0))
        return final_step_size + (step_size - final_step_size) * share

    return formula


@_schedule
def cosine_decay(step_size: Scalar, decay_steps: Scalar, final_step_size: Scalar = 0.0) -> Any:
    """Half a cosine from `step_size` to `final_step_size` over `decay_steps`, then flat.

    >>> schedule = minopt.cosine_decay(1.0, 100)
    >>> [round(schedule(i), 3) for i in (0, 50, 100, 200)]
    [1.0, 0.5, 0.0, 0.0]
    """
    check_number(step_size=step_size, final_step_size=final_step_size)
    check_positive(decay_steps=decay_steps)

    def formula(xp: Any, i: Step) -> Scalar:
        share = xp.sin(xp.pi / 2 * _left(xp, i, decay_steps)) ** 2
        return final_step_size + (step_size - final_step_size) * share

    return formula


def _check_boundaries(boundaries: Any, name: str, values: Any) -> None:
    for label, sequence in (("boundaries", boundaries), (name, values)):
        if not hasattr(sequence, "__len__") or getattr(sequence, "ndim", 1) != 1:
            raise ValueError(f"{label} must be a sequence, got {describe(sequence)}")
    if len(values) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} {name}, got {len(values)}"
        )
    for boundary in boundaries:
        check_number(boundaries=boundary)
    known = [float(boundary) for boundary in boundaries if not is_traced(boundary)]
    if any(a > b for a, b in itertools.pairwise(known)):
        raise ValueError(f"boundaries must be sorted, got {boundaries}")


@_schedule
def piecewise_constant(boundaries: Sequence[Scalar], values: Sequence[Scalar]) -> Any:
    """`values[count of boundaries < i]`: at a boundary, the old value still holds.

    >>> [minopt.piecewise_constant([10], [1.0, 0.5])(i) for i in (10, 11)]
    [1.0, 0.5]
    """
    _check_boundaries(boundaries, "values", values)
    for value in values:
        check_number(values=value)

    def formula(xp: Any, i: Step) -> Scalar:
        require_step(i)  # Comparing `i` itself is exact for any integer.
        passed = xp.sum(xp.asarray(i)[..., None] > xp.asarray(boundaries), axis=-1)
        return xp.asarray(values)[passed]

    return formula


def _since(xp: Any, i: Step, start: Scalar) -> Step:
    """The steps since `start`, and 0 before it, without wrapping around."""
    require_step(i)
    return widen_step(xp.maximum(i, start) - start)


@_schedule
def warmup(schedule: StepSize, warmup_steps: Scalar) -> Any:
    """A line from 0 to `schedule(0)`, then `schedule(i - warmup_steps)`.

    >>> schedule = minopt.warmup(0.5, 4)
    >>> [schedule(i) for i in (0, 2, 4, 6)]
    [0.0, 0.25, 0.5, 0.5]
    """
    check_nonnegative(warmup_steps=warmup_steps)
    then = make_schedule(schedule)

    def formula(xp: Any, i: Step) -> Scalar:
        climbed = step_as_float(i) / xp.where(warmup_steps > 0, warmup_steps, 1)
        return then(_since(xp, i, warmup_steps)) * xp.where(i < warmup_steps, climbed, 1.0)

    return formula


@_schedule
def join_schedules(schedules: Sequence[StepSize], boundaries: Sequence[Scalar]) -> Any:
    """The `schedules` in turn, each counting from its own start at one of the `boundaries`.

    >>> stable = minopt.warmup(1.0, 10)
    >>> schedule = minopt.join_schedules([stable, minopt.polynomial_decay(1.0, 20, 0.0)], [80])
    >>> [schedule(i) for i in (5, 50, 90)]
    [0.5, 1.0, 0.5]
    """
    _check_boundaries(boundaries, "schedules", schedules)
    first, *rest = map(make_schedule, schedules)

    def formula(xp: Any, i: Step) -> Scalar:
        require_step(i)
        # A schedule need not be defined outside its turn.
        if xp is _SCALAR or (xp is np and np.ndim(i) == 0):
            turn = sum(i >= start for start in boundaries)
            return rest[turn - 1](_since(xp, i, boundaries[turn - 1])) if turn else first(i)
        value = first(i)
        for start, schedule in zip(boundaries, rest, strict=True):
            later = schedule(_since(xp, i, start))
            value = (jnp if _on_device((value, later)) else xp).where(i < start, value, later)
        return value

    return formula
