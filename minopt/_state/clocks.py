"""Reads a clock: the counter of a wrapper, which the schedules inside it get as the step.

A clock that has not started holds a negative mark, and takes its time from the step around it.
"""

from typing import Any

import jax.numpy as jnp

from .._base.arrays import is_traced
from .._base.checks import step_as_int32
from .._base.types import Step

FRESH = -1  # It starts at the ticks that it would have made, had it been there from step 0.
CARRIED = -2  # `carry_over` added it, and it goes on from the step that schedules were reading.


def time_of(clock: Any, outer_step: Step, period: Any) -> Step:
    """Returns the step that schedules read inside a wrapper, given the one around it.

    `period` is the number of the wrapper's calls for each tick. A fresh clock starts at 0 if that
    is no constant, or if the outer step is None.
    """
    outer_step = 0 if outer_step is None else step_as_int32(outer_step)
    first = outer_step // int(period) if isinstance(period, int | float) else 0
    if not is_traced(clock):  # A schedule then gets a Python int, which cannot overflow.
        return {FRESH: first, CARRIED: outer_step}.get(int(clock), int(clock))
    start = jnp.where(clock == FRESH, first, outer_step).astype(clock.dtype)
    return jnp.where(clock < 0, start, clock)
