"""The two counts that the lift keeps in a node, unseen by the node's author.

`COUNT` is the number of a rule's updates since it was made or reset, which its `update` gets as
`i`. `CALLS` is never reset. It is kept where noise must differ between updates, and where
`set_params` must know whether a run has begun.

A count is negative while it is unknown, as when the moments came from another library. The next
update then takes it from the step.

A clock is the counter of a wrapper that the schedules inside it read as the step. Until it has
started it holds a mark, and takes its time from the step around it. The clock of `guarded` is only
a limit, so that a guard with nothing to skip changes no schedule.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._numerics.arrays import is_narrow, is_traced
from .._numerics.checks import step_as_int32
from .._numerics.types import Array, Step

COUNT, CALLS = NAMES = "update_count", "call_count"
UNKNOWN = -1

# A count is stored as a float32, so that a state can be averaged and differentiated. That type has
# every whole number up to `_EXACT`. Beyond it, each next float stands for the next count.
_EXACT, _BITS_OF_EXACT = 2**24, 0x4B800000
_LARGEST = 2**29
SETTLED = 2**20  # A count at which bias correction no longer does anything.


@jax.jit
def encode(count: Any) -> Array:
    """Returns the float32 that is stored for a count."""
    count = jnp.minimum(step_as_int32(count), _LARGEST)
    beyond = lax.bitcast_convert_type(count - _EXACT + _BITS_OF_EXACT, jnp.float32)
    return jnp.where(count <= _EXACT, count.astype(jnp.float32), beyond)


@jax.jit
def decode(stored: Array) -> Array:
    """Returns the int32 count that a stored float stands for. This is the inverse of `encode`."""
    if is_narrow(stored.dtype):
        raise TypeError(
            f"this state was cast to {stored.dtype}, which cannot hold its count of updates: to "
            "store a state in fewer bits, use minopt.compact(opt)"
        )
    stored = stored.astype(jnp.float32)
    beyond = lax.bitcast_convert_type(stored, jnp.int32) - _BITS_OF_EXACT + _EXACT
    return jnp.where(stored <= _EXACT, jnp.round(stored).astype(jnp.int32), beyond)


def presumed(count: Any) -> Any:
    """Returns a count that is marked as right unless a wrapper around the rule restarts it.

    An old state does not show whether its `lookahead` does that. See `migrations.py`.
    """
    return UNKNOWN - 1 - count


def latest(stored: Array) -> Array:
    """Returns the count, be it known or presumed, or else `UNKNOWN`."""
    count = decode(stored)
    return jnp.where(count < UNKNOWN, presumed(count), count)


def advanced(stored: Array, step: Step, passed: Step = None) -> Array:
    """Returns what is stored after this update.

    A count that is not known is what a wrapper has `passed` in place of the step, or else the step.
    Without either, the moments are taken for those of a long run.
    """
    if passed is None:
        count = latest(stored)
        count = jnp.where(count >= 0, count, SETTLED if step is None else step_as_int32(step))
    else:
        count = jnp.where(stored >= 0, decode(stored), step_as_int32(passed))
    return encode(count + 1).astype(stored.dtype)


def replaced(stored: Array, count: Any, where: Any = True) -> Array:
    """Returns another count, with the dtype, the batch axes and the sharding of `stored`."""
    return jnp.where(where, encode(count).astype(stored.dtype), stored)


def unknown_if_fresh(known: dict[str, Any], where: Any = True) -> dict[str, Any]:
    """Returns the counts for arrays that the user has edited. Fresh ones may now hold moments."""
    return {name: replaced(x, UNKNOWN, where & (x == 0)) for name, x in known.items()}


# This mark is only for a clock with a period. It starts at the ticks that it would have made, had
# it been there from step 0.
FRESH = -1
CARRIED = -(2**30)  # `carry_over` added it, and it goes on from the step that schedules read.


def time_of(clock: Any, outer_step: Step, period: Any) -> Step:
    """Returns a wrapper's clock without its marks, given the step around it.

    `period` is the number of the wrapper's calls for each tick, or None if it declares none. A
    fresh clock starts at 0 if that is no constant, or if the outer step is None.
    """
    outer_step = 0 if outer_step is None else step_as_int32(outer_step)
    starts = {CARRIED: outer_step}
    if period is not None:
        starts[FRESH] = outer_step // int(period) if isinstance(period, int | float) else 0
    if not is_traced(clock):  # A schedule then gets a Python number, which cannot overflow.
        time = jnp.asarray(clock).item()
        return starts.get(time, time)
    time = clock
    for mark, start in starts.items():
        time = jnp.where(clock.astype(jnp.int32) == mark, jnp.asarray(start, clock.dtype), time)
    return time
