"""A search along a line for a step that meets the strong Wolfe conditions.

A step meets them if the loss fell by a fair part of what the first slope promised, and the
slope flattened. The search lengthens the step until it has passed a minimum, then narrows
that bracket by interpolation (Nocedal and Wright, Numerical Optimization).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base.types import Array, Params

ValueAndGrad = Callable[[Params], tuple[Array, Params]]

DECREASE, FLATTENING = 1e-4, 0.9  # Wolfe's c1 and c2.
GROWTH, MAX_TRIALS = 5, 20


class Point(NamedTuple):
    params: Params
    loss: Array
    grads: Params


class _Search(NamedTuple):
    point: Point  # The last trial.
    length: Array  # Of the next trial.
    low: Array  # The best trial so far: its length, the loss's rise there, and the slope.
    high: Array  # The bracket's other end, infinitely far until a minimum has been passed.
    trials: Array
    done: Array
    found: Array


def dot(a: Params, b: Params, dtype: Any) -> Array:
    """The real inner product of two trees."""
    parts = jax.tree.map(lambda x, y: jnp.sum(x.conj() * y).real.astype(dtype), a, b)
    return sum(jax.tree.leaves(parts), jnp.zeros((), dtype))


def _interpolate(low: Array, high: Array) -> Array:
    """The length at the minimum of the cubic through both ends, kept away from them."""
    width = high[0] - low[0]
    # In units where the bracket is [0, 1] and the cubic is -u + b·u² + c·u³.
    rise, slope = (high[1] - low[1]) / -(low[2] * width), high[2] / -low[2]
    b, c = 3 * rise + 2 - slope, slope - 1 - 2 * rise
    root = jnp.sqrt(b * b + 3 * c)
    u = jnp.where(b > 0, 1 / (b + root), (root - b) / (3 * c))  # Each free of cancellation.
    # A cubic retreats too slowly from a steep wall, so lean towards the parabola's minimum.
    u = jnp.where(rise > 0, jnp.minimum(u, (u + 0.5 / (rise + 1)) / 2), u)
    # While every trial has been too long, the right length may be far shorter.
    overshot = low[0] == 0
    u = jnp.where(jnp.isfinite(u), u, jnp.where(overshot, 0.1, 0.5))  # A loss was not finite.
    return low[0] + width * jnp.clip(u, jnp.where(overshot, 1e-3, 0.1), 0.9)


def search(
    value_and_grad: ValueAndGrad, start: Point, direction: Params, stay: Array, once: Any = False
) -> tuple[Point, Array, Array]:
    """`(point, found, evaluations)`, where the point is the last one that was tried.

    With `stay`, it evaluates `start.params` itself and returns that point, so that the
    caller needs no second copy of the loss in its compiled code. With `once`, it tries
    the whole step and no other, and any fall will do if the loss curves upwards.
    """
    dtype = start.loss.dtype
    first_slope = dot(start.grads, direction, dtype)

    def attempt(old: _Search) -> _Search:
        def move(x: Array, d: Array) -> Array:
            return jnp.where(stay, x, x + old.length.astype(d.dtype) * d)

        params = jax.tree.map(move, start.params, direction)
        loss, grads = value_and_grad(params)
        # A loss is a long sum, so the last third of its digits is not trusted.
        eps = max(float(jnp.finfo(kind).eps) for kind in (loss.dtype, dtype))
        noise = eps ** (2 / 3) * abs(start.loss)
        # JAX's gradient of a complex weight is the conjugate of the way uphill.
        point = Point(params, loss.astype(dtype), jax.tree.map(jnp.conj, grads))
        rise, slope = point.loss - start.loss, dot(point.grads, direction, dtype)
        # Slopes still measure a change that rounding hides in the loss or in the weights.
        estimate = old.length * (first_slope + slope) / 2
        hidden = jnp.maximum(abs(rise), abs(estimate)) <= noise
        unchanged = (rise == 0) & (slope == first_slope)
        rise = jnp.where(hidden | unchanged, estimate, rise)

        trial = jnp.stack([old.length, rise, slope])
        fell = jnp.isfinite(trial).all() & (rise <= DECREASE * old.length * first_slope)
        better = fell & (rise < old.low[1])
        passed = slope * (old.high[0] - old.low[0]) > 0
        low = jnp.where(better, trial, old.low)
        high = jnp.where(better, jnp.where(passed, old.low, old.high), trial)
        bracketed = jnp.isfinite(high[0])
        length = jnp.where(bracketed, _interpolate(low, high), GROWTH * old.length)
        # At a kink or at the edge of the domain no slope is flat: go back to the best trial.
        tight = abs(high[0] - low[0]) < 0.1 * low[0]
        settle = bracketed & (low[0] > 0) & (tight | (old.trials == MAX_TRIALS - 2))
        length = jnp.where(settle, low[0], length)

        wolfe = fell & (abs(slope) <= FLATTENING * -first_slope)
        settled = old.length == old.low[0]
        enough = settled | (once & fell & (slope > first_slope))
        found = stay | wolfe | (enough & (point.loss < start.loss))
        # No step is left if this one changes nothing, and twice as much is too long.
        hopeless = unchanged & (high[0] < 2 * old.length)
        done = found | settled | once | hopeless
        return _Search(point, length, low, high, old.trials + 1, done, found)

    downhill = jnp.isfinite(start.loss) & jnp.isfinite(first_slope) & (first_slope < 0)
    low, high = jnp.zeros(3, dtype).at[2].set(first_slope), jnp.full(3, jnp.inf, dtype)
    first = _Search(start, jnp.ones((), dtype), low, high, jnp.int32(0), ~downhill & ~stay, stay)
    last = jax.lax.while_loop(lambda old: ~old.done & (old.trials < MAX_TRIALS), attempt, first)
    return last.point, last.found, last.trials
