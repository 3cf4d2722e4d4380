"""Bridges to optax, Flax and NumPyro. Each imports its library when it is called."""

from ._from_optax import from_optax
from ._numpyro import to_numpyro
from ._states import get_state, set_state
from ._to_optax import to_optax

__all__ = ["from_optax", "get_state", "set_state", "to_numpyro", "to_optax"]
