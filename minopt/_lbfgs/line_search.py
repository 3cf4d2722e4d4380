"""A search along a line for a step that meets the strong Wolfe conditions.

A step meets them if the loss fell by a fair part of what the first slope promised, and the
slope flattened. The search lengthens the step until it has passed a minimum, then narrows
that bracket by interpolation (Nocedal and Wright, Numerical Optimization).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.types import Array, Params

ValueAndGrad = Callable[[Params], tuple[Array, Params]]

DECREASE, FLATTENING = 1e-4, 0.9  # Wolfe's c1 and c2.
GROWTH = 5  # Each trial is this many times as long as the last, until a minimum is bracketed.
MAX_TRIALS = 20

# A trial is summarized by an array of three numbers: the step's length, how much the loss rose
# from the start, and the slope along the line there. These are their indices.
LENGTH, RISE, SLOPE = range(3)


class Point(NamedTuple):
    """Parameters, with the loss and its gradient there."""

    params: Params
    loss: Array
    grads: Params


class _SearchState(NamedTuple):
    """The carry of the search's loop."""

    point: Point  # The last trial.
    length: Array  # The length of the next trial.
    low: Array  # The summary of the best trial so far.
    high: Array  # The bracket's other end, infinitely far until a minimum has been passed.
    trials: Array
    done: Array
    succeeded: Array


def dot(a: Params, b: Params, dtype: Any) -> Array:
    """Returns the real part of the inner product of two pytrees, as a scalar of `dtype`."""
    leaf_sums = jax.tree.map(lambda x, y: jnp.sum(x.conj() * y).real.astype(dtype), a, b)
    return sum(jax.tree.leaves(leaf_sums), jnp.zeros((), dtype))


def _interpolate(low: Array, high: Array) -> Array:
    """Returns the next length to try between the two trials that bracket a minimum.

    It is the minimum of the cubic that fits the loss and slope at both, kept away from the ends.
    """
    width = high[LENGTH] - low[LENGTH]
    # In units where the bracket is [0, 1] and the cubic is -u + b·u² + c·u³.
    rise = (high[RISE] - low[RISE]) / -(low[SLOPE] * width)
    slope = high[SLOPE] / -low[SLOPE]
    b, c = 3 * rise + 2 - slope, slope - 1 - 2 * rise
    root = jnp.sqrt(b * b + 3 * c)
    u = jnp.where(b > 0, 1 / (b + root), (root - b) / (3 * c))  # Each free of cancellation.
    # A cubic retreats too slowly from a steep wall, so lean towards the parabola's minimum.
    u = jnp.where(rise > 0, jnp.minimum(u, (u + 0.5 / (rise + 1)) / 2), u)
    # While every trial has been too long, the right length may be far shorter.
    overshot = low[LENGTH] == 0
    u = jnp.where(jnp.isfinite(u), u, jnp.where(overshot, 0.1, 0.5))  # A loss was not finite.
    return low[LENGTH] + width * jnp.clip(u, jnp.where(overshot, 1e-3, 0.1), 0.9)


def search(
    value_and_grad: ValueAndGrad,
    start: Point,
    direction: Params,
    evaluate_only: Array,
    single_trial: Any = False,
) -> tuple[Point, Array, Array]:
    """Searches from `start` along `direction`, and returns `(point, succeeded, evaluations)`.

    The point is the last one that was tried, even if the search failed. With `evaluate_only`, it
    evaluates `start.params` itself and returns that point, so that the caller needs no second copy
    of the loss in its compiled code. With `single_trial`, it tries only the step of length 1, and
    accepts it without a flat slope if the loss fell enough and curves upwards.
    """
    dtype = start.loss.dtype
    first_slope = dot(start.grads, direction, dtype)

    def try_step(old: _SearchState) -> _SearchState:
        """Evaluates one trial, updates the bracket, and chooses the next length."""

        def move(x: Array, d: Array) -> Array:
            return jnp.where(evaluate_only, x, x + old.length.astype(d.dtype) * d)

        params = jax.tree.map(move, start.params, direction)
        loss, grads = value_and_grad(params)
        # A loss is a long sum, so the last third of its digits is not trusted.
        eps = max(float(jnp.finfo(t).eps) for t in (loss.dtype, dtype))
        noise = eps ** (2 / 3) * abs(start.loss)
        # JAX's gradient of a complex weight is the conjugate of the way uphill.
        point = Point(params, loss.astype(dtype), jax.tree.map(jnp.conj, grads))
        rise, slope = point.loss - start.loss, dot(point.grads, direction, dtype)
        # Slopes still measure a change that rounding hides in the loss or in the weights.
        estimate = old.length * (first_slope + slope) / 2
        lost_in_noise = jnp.maximum(abs(rise), abs(estimate)) <= noise
        unchanged = (rise == 0) & (slope == first_slope)
        rise = jnp.where(lost_in_noise | unchanged, estimate, rise)

        trial = jnp.stack([old.length, rise, slope])
        fell_enough = jnp.isfinite(trial).all() & (rise <= DECREASE * old.length * first_slope)
        better = fell_enough & (rise < old.low[RISE])
        passed_minimum = slope * (old.high[LENGTH] - old.low[LENGTH]) > 0
        low = jnp.where(better, trial, old.low)
        high = jnp.where(better, jnp.where(passed_minimum, old.low, old.high), trial)
        bracketed = jnp.isfinite(high[LENGTH])
        length = jnp.where(bracketed, _interpolate(low, high), GROWTH * old.length)
        # At a kink or at the edge of the domain no slope is flat: go back to the best trial.
        is_tight = abs(high[LENGTH] - low[LENGTH]) < 0.1 * low[LENGTH]
        return_to_best = bracketed & (low[LENGTH] > 0) & (is_tight | (old.trials == MAX_TRIALS - 2))
        length = jnp.where(return_to_best, low[LENGTH], length)

        meets_wolfe = fell_enough & (abs(slope) <= FLATTENING * -first_slope)
        is_at_best = old.length == old.low[LENGTH]
        acceptable = is_at_best | (single_trial & fell_enough & (slope > first_slope))
        succeeded = evaluate_only | meets_wolfe | (acceptable & (point.loss < start.loss))
        # No step is left if this one changes nothing, and twice as much is too long.
        hopeless = unchanged & (high[LENGTH] < 2 * old.length)
        done = succeeded | is_at_best | single_trial | hopeless
        return _SearchState(point, length, low, high, old.trials + 1, done, succeeded)

    downhill = jnp.isfinite(start.loss) & jnp.isfinite(first_slope) & (first_slope < 0)
    low, high = jnp.zeros(3, dtype).at[SLOPE].set(first_slope), jnp.full(3, jnp.inf, dtype)
    initial = _SearchState(
        point=start,
        length=jnp.ones((), dtype),
        low=low,
        high=high,
        trials=jnp.int32(0),
        done=~downhill & ~evaluate_only,
        succeeded=evaluate_only,
    )
    last = jax.lax.while_loop(lambda old: ~old.done & (old.trials < MAX_TRIALS), try_step, initial)
    return last.point, last.succeeded, last.trials
