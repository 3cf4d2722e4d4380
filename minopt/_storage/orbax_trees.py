"""`migrate`, for the pytrees that Orbax and `flax.serialization` store."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import copy_aliased, is_key
from .._state.host import to_numpy
from . import migrations
from .entries import StoredArray
from .manifest import Type
from .restore import describe_differences, device_put_like


def _by_path(arrays: Mapping[migrations.Keys, Any], count: int = 0) -> dict[str, Any]:
    """Returns the arrays with their keys joined. There must be at least `count` distinct ones."""
    by_path = {"/".join(keys): x for keys, x in arrays.items()}
    if len(by_path) < max(len(arrays), count):
        raise ValueError("migrate cannot tell two leaves apart, whose paths are spelled alike")
    return by_path


def _type_of(name: str, x: Any) -> Type:
    """Returns the dtype that JAX would give a leaf, and its shape. A key has its data's."""
    stored = StoredArray(x, [name]).stored_type()
    return stored.dtype.name, stored.shape


def migrate(like: Any, stored: Any) -> Any:
    """What any release of minopt stored with Orbax or Flax, in the form and shardings of `like`.

    Args:
        like: a fresh state of the same optimizer and parameters, or of `to_optax`, or any pytree
            that holds one, such as a `TrainState`. It may be abstract.
        stored: what Orbax's `restore` or Flax's `msgpack_restore` gives without a target, or what
            a pickle held.

    >>> tx = minopt.interop.to_optax(minopt.adam(0.1))
    >>> stored = {"step": 7, "counters": {}, "slots": {"m": {"w": 0.5}, "v": {"w": 0.25}}}
    >>> opt_state = minopt.migrate(tx.init({"w": 0.0}), stored)
    >>> print(opt_state["step"], opt_state["slots"]["m"]["w"], list(opt_state["counters"]))
    7 0.5 ['update_count']
    """
    wanted = _by_path(migrations.arrays_by_keys(like), len(jax.tree.leaves(like)))
    by_keys, advice = migrations.arrays_of_today(like, stored)
    arrays = _by_path(by_keys)
    entries = migrations.entries_of_tree(arrays, wanted)
    values = {
        name: arrays[source]
        if source is not None
        else entries.count(name, np.shape(wanted[name]), lambda old: to_numpy(arrays[old]))
        for name, source in entries.sources.items()
    }
    expected = {name: _type_of(name, x) for name, x in wanted.items()}
    actual = {name: _type_of(name, x) for name, x in values.items()}
    for name in expected.keys() & actual.keys():  # A Python number fits any dtype.
        pair = wanted[name], values[name]
        if any(getattr(x, "weak_type", not hasattr(x, "dtype")) for x in pair):
            actual[name] = expected[name][0], actual[name][1]
    if problems := describe_differences(expected, actual):
        raise ValueError(f"the stored tree differs from `like`{problems}{advice}")

    def put(value: Any, like: Any) -> Any:
        if not hasattr(like, "dtype"):
            return np.asarray(value).item()
        if is_key(value):
            value = jax.random.key_data(value)
        elif not hasattr(value, "dtype"):
            value = np.asarray(value, like.dtype)
        return device_put_like(value, like)

    leaves = [put(values[name], x) for name, x in wanted.items()]
    return copy_aliased(jax.tree.structure(like).unflatten(leaves), stored)
