"""Reads a clock: the counter of a wrapper, which the schedules inside it get as the step.

A clock that has not started holds a mark, and takes its time from the step around it.
"""

from typing import Any

import jax.numpy as jnp

from .._base.arrays import is_traced
from .._base.checks import step_as_int32
from .._base.types import Step

# This mark is only for a clock with a period. It starts at the ticks that it would have made, had
# it been there from step 0.
FRESH = -1
CARRIED = -(2**30)  # `carry_over` added it, and it goes on from the step that schedules read.


def time_of(clock: Any, outer_step: Step, period: Any) -> Step:
    """Returns the step that schedules read inside a wrapper, given the one around it.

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
