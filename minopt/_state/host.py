"""Copies of arrays on the host, for pickles, files and comparisons."""

from typing import Any

import jax
import numpy as np

from .._numerics.arrays import is_key, is_traced

# Every pickle starts with this number. What it names is in `minopt/_pickle_names.py`.
PICKLE_VERSION = 2


def check_pickle_version(version: int) -> None:
    """Raises if a pickle was written in a newer format than this release reads."""
    if version > PICKLE_VERSION:
        raise ValueError(
            f"this pickle has format {version}, and this minopt reads up to "
            f"{PICKLE_VERSION}: upgrade minopt"
        )


def to_numpy(x: Any) -> np.ndarray:
    """Returns an array's value, or a PRNG key's data, as a NumPy array that may share memory."""
    if is_traced(x):
        raise TypeError("a state has no values inside jit: store or compare it outside")
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError("this process holds only a part of the state: checkpoint it with Orbax")
    if is_key(x):
        x = jax.random.key_data(x)
    if isinstance(x, jax.Array) and [device.platform for device in x.devices()] != ["cpu"]:
        if not x.is_fully_addressable:  # Replicated, and a copy would need every process.
            return to_numpy(x.addressable_data(0))
        x = x.copy()  # JAX keeps the host copy for as long as the array lives.
    return np.asarray(x)


def load_key(data: np.ndarray, implementation: str) -> jax.Array:
    """Returns the PRNG key that a `_PickledKey` stored. Pickles name this function."""
    return jax.random.wrap_key_data(jax.numpy.asarray(data), impl=implementation)


class _PickledKey:
    """Stands in for a PRNG key while it is pickled, and unpickles as the key itself."""

    def __init__(self, key: jax.Array) -> None:
        self.arguments = to_numpy(key), str(jax.random.key_impl(key))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_key, self.arguments


def picklable(tree: Any) -> Any:
    """Returns `tree` with NumPy arrays in place of JAX arrays, and stand-ins for PRNG keys.

    A pickle that names JAX's own classes might not load after JAX is upgraded.
    """

    def leaf_to_host(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return _PickledKey(x) if is_key(x) else to_numpy(x)

    return jax.tree.map(leaf_to_host, tree)
