"""Type aliases that the whole package shares."""

from collections.abc import Callable, Hashable
from typing import Any, Concatenate, TypeAlias

import jax

Array: TypeAlias = jax.Array
Params: TypeAlias = Any
Updates: TypeAlias = Any
State: TypeAlias = Any
Step: TypeAlias = Any
Scalar: TypeAlias = Any
Schedule: TypeAlias = Callable[[Step], Scalar]
StepSize: TypeAlias = Scalar | Schedule
AxisName: TypeAlias = Hashable

InitFn: TypeAlias = Callable[[Params], State]
UpdateFn: TypeAlias = Callable[Concatenate[Step, Updates, State, ...], State]  # And keywords.
ParamsFn: TypeAlias = Callable[[State], Params]

# One array's state, and the three functions that a rule defines on it.
Slots: TypeAlias = Any
ArrayTriple: TypeAlias = tuple[
    Callable[[Array], Slots],
    Callable[[Step, Array, Slots], Slots],
    Callable[[Slots], Array],
]

# One value for each buffer of a layout, by the buffer's key.
Buffers: TypeAlias = dict[str, Any]
