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

from .._numerics import checks
from .._numerics.arrays import is_traced
from .._numerics.types import Scalar, Schedule, Step, StepSize
from .kinds import Product
from .recipe import Maker, Recipe, RecipeValue

P = ParamSpec("P")

# Stands in for `numpy` when the step is a Python int. Without `jit`, the overhead of NumPy's own
# functions would make a small update take half as long again.
_SCALAR_MATH = types.SimpleNamespace(
    pi=math.pi,
    sin=math.sin,
    maximum=max,
    where=lambda condition, a, b: a if condition else b,
    power=np.power,
    sum=np.sum,
    asarray=np.asarray,
)


class _Schedule(RecipeValue):
    """A built-in schedule: a function of the step that compares and pickles by its recipe."""

    def __call__(self, i: Step) -> Scalar:
        """Returns the value at step `i`, as a Python number if it is a scalar on the host."""
        value = self._built(i)
        on_host = isinstance(value, np.ndarray | np.generic) and value.ndim == 0
        return value.item() if on_host else value  # A Python float promotes nothing.


def _schedule_maker(function: Callable[P, Callable[[Any, Step], Scalar]]) -> Callable[P, Schedule]:
    """Turns a function that returns a `formula(xp, i)` into a public maker of schedules.

    `xp` is the array module to compute with. It is `jax.numpy` if the step or an argument is a JAX
    array, and otherwise `numpy`, or `_SCALAR_MATH` for a Python int.
    """

    def build(recipe: Recipe) -> Schedule:
        for x in jax.tree.leaves(recipe.arguments):
            if isinstance(x, Product):
                x.require_schedule()
        formula, on_device = recipe.call(), _has_jax_array(recipe.arguments)

        def schedule(i: Step) -> Scalar:
            if not on_device and type(i) is int:
                return formula(_SCALAR_MATH, i)
            if not on_device and not isinstance(i, jax.Array):
                return formula(np, checks.widen_step(i))
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return formula(jnp, checks.widen_step(i))

        return schedule

    return Maker(function, build, _Schedule, returns="Schedule").public


def _has_jax_array(tree: Any) -> bool:
    """Returns whether any leaf of `tree` is a JAX array or a tracer."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def make_schedule(scalar_or_schedule: StepSize) -> Schedule:
    """`scalar_or_schedule` as it is if it is callable, else as a constant schedule.

    >>> minopt.make_schedule(0.5)(7)
    0.5
    """
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if not checks.is_real(scalar_or_schedule) or np.ndim(scalar_or_schedule) != 0:
        raise TypeError(
            f"step_size must be a number or a schedule, got {checks.describe(scalar_or_schedule)}"
        )
    return constant(scalar_or_schedule)


@_schedule_maker
def constant(step_size: Scalar) -> Any:
    """`step_size` at every step.

    >>> minopt.constant(0.5)(7)
    0.5
    """
    checks.check_number(step_size=step_size)
    return lambda xp, i: step_size


@_schedule_maker
def exponential_decay(step_size: Scalar, decay_steps: Scalar, decay_rate: Scalar) -> Any:
    """`step_size · decay_rate^(i / decay_steps)`.

    >>> minopt.exponential_decay(1.0, 10, 0.5)(20)
    0.25
    """
    checks.check_finite(step_size=step_size)
    checks.check_positive(decay_steps=decay_steps)
    checks.check_nonnegative(decay_rate=decay_rate)

    def formula(xp: Any, i: Step) -> Scalar:
        periods = checks.step_as_float(i) / decay_steps
        # A float32 has few of the digits by which a rate differs from 1, but its logarithm has all.
        if xp is jnp and not is_traced(decay_rate) and 0.5 < float(decay_rate) < 2:
            return step_size * jnp.exp(periods * math.log(decay_rate))
        return step_size * xp.power(decay_rate, periods)

    return formula


@_schedule_maker
def inverse_time_decay(
    step_size: Scalar, decay_steps: Scalar, decay_rate: Scalar, staircase: bool = False
) -> Any:
    """`step_size / (1 + decay_rate · i / decay_steps)`; `staircase` floors the quotient.

    >>> minopt.inverse_time_decay(1.0, 10, 1.0)(30)
    0.25
    """
    checks.check_finite(step_size=step_size, decay_rate=decay_rate)
    checks.check_positive(decay_steps=decay_steps)
    checks.as_flag(staircase=staircase)

    def formula(xp: Any, i: Step) -> Scalar:
        step = checks.step_as_float(i)
        # Not `floor(a / b)`: XLA turns that into a product, which can land just under a stair.
        periods = step // decay_steps if staircase else step / decay_steps
        return step_size / (1 + decay_rate * periods)

    return formula


def _fraction_left(xp: Any, i: Step, steps: Scalar) -> Scalar:
    """Returns the fraction of `steps` that remains at step `i`, from 1 down to exactly 0."""
    steps = steps + (steps == 0) * 2.0**-30  # A decay of no steps ends just after step 0.
    return xp.maximum(steps - checks.step_as_float(i), 0) / steps


@_schedule_maker
def polynomial_decay(
    step_size: Scalar, decay_steps: Scalar, final_step_size: Scalar, power: Scalar = 1.0
) -> Any:
    """From `step_size` to `final_step_size` as `(1 - i / decay_steps)^power`, then flat.

    >>> minopt.polynomial_decay(1.0, 10, 0.5)(5)
    0.75
    """
    checks.check_finite(step_size=step_size, final_step_size=final_step_size)
    checks.check_nonnegative(decay_steps=decay_steps, power=power)
    # In optax's order, the number of steps would be the final value or the power.
    is_known = not any(map(is_traced, (decay_steps, final_step_size, power)))
    if is_known and float(decay_steps) < 1 and (float(final_step_size) >= 1 or float(power) >= 10):
        raise ValueError(
            f"decay_steps is {decay_steps}, which looks like optax's order: write "
            "polynomial_decay(step_size, decay_steps, final_step_size, power). If you did, pass "
            "decay_steps=1, which gives the same value at every whole step"
        )

    def formula(xp: Any, i: Step) -> Scalar:
        left = _fraction_left(xp, i, decay_steps)
        # The slope of a root at 0 is infinite, which would make derivatives NaN.
        share = xp.where(left > 0, xp.where(left > 0, left, 1) ** power, 1.0 * (power == 0))
        return final_step_size + (step_size - final_step_size) * share

    return formula


@_schedule_maker
def cosine_decay(step_size: Scalar, decay_steps: Scalar, *, final_step_size: Scalar = 0.0) -> Any:
    """Half a cosine from `step_size` to `final_step_size` over `decay_steps`, then flat.

    The final value is no fraction of the first, as optax's `alpha` is.

    >>> schedule = minopt.cosine_decay(1.0, 100)
    >>> [round(schedule(i), 3) for i in (0, 50, 100, 200)]
    [1.0, 0.5, 0.0, 0.0]
    """
    checks.check_finite(step_size=step_size, final_step_size=final_step_size)
    checks.check_nonnegative(decay_steps=decay_steps)

    def formula(xp: Any, i: Step) -> Scalar:
        share = xp.sin(xp.pi / 2 * _fraction_left(xp, i, decay_steps)) ** 2
        return final_step_size + (step_size - final_step_size) * share

    return formula


def _check_boundaries(boundaries: Any, name: str, values: Any) -> None:
    """Raises unless `boundaries` are sorted numbers, and `values` has one more item than they do.

    `name` is what the error calls `values`. Traced boundaries are not checked for their order.
    """
    for label, sequence in (("boundaries", boundaries), (name, values)):
        if not hasattr(sequence, "__len__") or getattr(sequence, "ndim", 1) != 1:
            raise ValueError(f"{label} must be a sequence, got {checks.describe(sequence)}")
    if len(values) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} {name}, got {len(values)}"
        )
    for boundary in boundaries:
        checks.check_number(boundaries=boundary)
    known = [float(boundary) for boundary in boundaries if not is_traced(boundary)]
    if any(a > b for a, b in itertools.pairwise(known)):
        raise ValueError(f"boundaries must be sorted, got {boundaries}")


@_schedule_maker
def piecewise_constant(boundaries: Sequence[Scalar], values: Sequence[Scalar]) -> Any:
    """`values[count of boundaries < i]`: at a boundary, the old value still holds.

    >>> [minopt.piecewise_constant([10], [1.0, 0.5])(i) for i in (10, 11)]
    [1.0, 0.5]
    """
    _check_boundaries(boundaries, "values", values)
    for value in values:
        checks.check_number(values=value)

    def formula(xp: Any, i: Step) -> Scalar:
        checks.require_step(i)  # Comparing `i` itself is exact for any integer.
        passed = xp.sum(xp.asarray(i)[..., None] > xp.asarray(boundaries), axis=-1)
        return xp.asarray(values)[passed]

    return formula


def _steps_since(xp: Any, i: Step, start: Scalar) -> Step:
    """Returns `i - start`, or 0 before `start`, so that an unsigned step cannot wrap around."""
    checks.require_step(i)
    return checks.widen_step(xp.maximum(i, start) - start)


@_schedule_maker
def warmup(schedule: StepSize, warmup_steps: Scalar) -> Any:
    """A line from 0 to `schedule(0)`, then `schedule(i - warmup_steps)`.

    >>> schedule = minopt.warmup(0.5, 4)
    >>> [schedule(i) for i in (0, 2, 4, 6)]
    [0.0, 0.25, 0.5, 0.5]
    """
    checks.check_nonnegative(warmup_steps=warmup_steps)
    after_warmup = make_schedule(schedule)
    if not callable(schedule):
        checks.check_finite(schedule=schedule)

    def formula(xp: Any, i: Step) -> Scalar:
        ramp = checks.step_as_float(i) / xp.where(warmup_steps > 0, warmup_steps, 1)
        value = after_warmup(_steps_since(xp, i, warmup_steps))
        return value * xp.where(i < warmup_steps, ramp, 1.0)

    return formula


@_schedule_maker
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
        checks.require_step(i)
        # For a single step on the host, call only the current schedule. The others need not be
        # defined there.
        if xp is _SCALAR_MATH or (xp is np and np.ndim(i) == 0):
            passed = sum(i >= start for start in boundaries)
            if not passed:
                return first(i)
            return rest[passed - 1](_steps_since(xp, i, boundaries[passed - 1]))
        value = first(i)
        for start, schedule in zip(boundaries, rest, strict=True):
            later = schedule(_steps_since(xp, i, start))
            value = (jnp if _has_jax_array((value, later)) else xp).where(i < start, value, later)
        return value

    return formula
