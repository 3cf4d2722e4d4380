"""Turns the leaves of a user's tree into JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import NUMERIC
from .checks import describe


def as_arrays(values: list[Any], paths: Any, what: str) -> list[Any]:
    """JAX arrays from leaves. `paths()` is called for the error alone."""
    for n, x in enumerate(values):
        if not isinstance(x, NUMERIC) or (isinstance(x, np.ndarray) and x.dtype.kind in "OSU"):
            raise TypeError(f"{what} {paths()[n]} must be an array, got {describe(x)}")
        if not _is_ready(x) and _loses_digits(x):
            raise ValueError(f"{what} {paths()[n]} needs 64-bit integers: set jax_enable_x64")
    return [x if _is_ready(x) else jnp.asarray(x) for x in values]


def _is_ready(x: Any) -> bool:
    return isinstance(x, jax.Array) or getattr(x, "dtype", None) == jax.dtypes.float0


def _loses_digits(x: Any) -> bool:
    """Whether JAX would wrap this integer around without a word."""
    x = np.asarray(x)
    return x.dtype.kind in "iu" and bool(np.any(x.astype(jnp.result_type(x)) != x))
