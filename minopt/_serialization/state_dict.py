"""A state as flat, named NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.checks import describe
from .._state.state import OptimizerState
from . import manifest
from .entries import checkpoint_entries
from .restore import build_state, current_types, describe_differences, expected_entries


def state_dict(state: OptimizerState) -> dict[str, np.ndarray]:
    """A copy of the state as NumPy arrays, named by parameter path, rule and slot.

    The result is the same whatever buffers the state shares.

    >>> sorted(minopt.state_dict(minopt.rmsprop(0.1).init_fn({"w": jnp.ones(2)})))
    ["['w']/rmsprop/params", "['w']/rmsprop/v"]
    """
    return {name: array.copy() for name, array in checkpoint_entries(state)}


def load_state_dict(like: OptimizerState, arrays: Mapping[str, Any]) -> OptimizerState:
    """The state that `state_dict` turned into `arrays`, with `like`'s buffers and shardings.

    `arrays` may also be `numpy.load` of a checkpoint.

    >>> like = minopt.sgd(0.1).init_fn({"w": 0.0})
    >>> state = minopt.load_state_dict(like, {"['w']/sgd/params": jnp.float32(2)})
    >>> print(minopt.eval_params(state)["w"])
    2.0
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must map names to arrays, got {describe(arrays)}")
    given = {name: np.asarray(arrays[name]) for name in arrays if name != manifest.NAME}
    left_out, checksums = {}, {}
    if manifest.NAME in arrays:
        try:
            contents = manifest.decode(np.asarray(arrays[manifest.NAME]).tobytes())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read the manifest among the arrays: {error}") from error
        checksums = {name: crc for name, crc in contents.checksums.items() if name not in given}
        left_out = {name: contents.types[name] for name in checksums}
    like, expected, entries = expected_entries(like, given | left_out)
    sources = {name: source for name, source in entries.sources.items() if name not in left_out}
    for name, source in sources.items():
        # NumPy's own files keep bfloat16 as raw bytes.
        raw = name in expected and f"V{np.dtype(expected[name][0]).itemsize}"
        if source is not None and raw and given[source].dtype == raw:
            given[source] = given[source].view(expected[name][0])
    given_types = {name: (x.dtype.name, x.shape) for name, x in given.items()} | left_out
    if problems := describe_differences(expected, current_types(entries, given_types, expected)):
        raise ValueError(f"the state dict's entries differ from those of `like`{problems}")

    def read(name: str) -> np.ndarray:
        dtype, shape = expected[name]
        if source := sources[name]:
            return given[source].astype(dtype)
        return entries.count(name, shape, given.__getitem__)

    return build_state(like, sources, checksums, read)
