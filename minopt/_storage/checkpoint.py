"""A state as named arrays: in a checkpoint file, or in a dict."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._numerics.checks import as_flag, as_scalar, check_nonnegative, describe
from .._numerics.types import Step
from .._state.node import optimizer_name
from .._state.state import OptimizerState, layout_and_root, make_state
from . import archive, atomic, manifest, migrations
from .entries import checkpoint_entries, entry_types, evaluated_slots, frozen_weights_only
from .manifest import Manifest
from .restore import restore

Path = str | os.PathLike[str]


def save(path: Path, state: OptimizerState, step: Step, *, frozen: bool = True) -> None:
    """Writes `state` and `step` to one `.npz` file at exactly `path`.

    The file is on disk when this returns. If it fails, an earlier file there is unchanged.
    A `path` that names a folder, a pipe, a device or a read-only file is refused.

    With `frozen=False`, it has only a checksum of each leaf that no rule moves: a frozen one,
    an integer or a key. `load` then takes those from its `like`.

    >>> minopt.save("run.npz", minopt.adam(0.1).init_fn({"w": jnp.ones(2)}), step=7)
    """
    try:
        layout, root = layout_and_root(state)
    except TypeError as error:
        recipe = '"One checkpoint of a whole run" in docs/guide/cookbook.md'
        raise TypeError(f"{error}. To save a tree of states, see {recipe}") from None
    if root.inner.maker_name is None:
        raise TypeError(
            "this state does not know its rule, so it could not be loaded: pass "
            "like=opt_init(params) to pack_optimizer_state"
        )
    path, step = os.fspath(path), np.asarray(as_scalar("step", step)).item()
    check_nonnegative(step=step)
    stored, checksums = state, {}
    if not as_flag(frozen=frozen):
        stored = make_state(layout, root.with_slots({"params": {}}))
        left_out = checkpoint_entries(frozen_weights_only(state))
        checksums = {name: archive.checksum(x) for name, x in left_out}
    contents = Manifest(
        step, optimizer_name(root.inner), entry_types(state), checksums, evaluated_slots(root)
    )
    text = contents.encode()
    if len(text) > manifest.LIMIT:
        raise ValueError(f"cannot save {path}: its manifest would exceed {manifest.LIMIT} bytes")
    members = itertools.chain([(manifest.NAME, np.array(text))], checkpoint_entries(stored))
    with atomic.atomic_write(path) as file:
        archive.write(file, members)


def load(path: Path, like: OptimizerState) -> tuple[OptimizerState, Step]:
    """`(state, step)` from the file that `save` wrote at `path`. It runs no code from the file.

    `like` is a state of the same optimizer and parameters, perhaps from `jax.eval_shape`.
    It gives the result its buffers and shardings, and the frozen leaves that the file lacks.

    >>> state = minopt.adam(0.1).init_fn({"w": jnp.ones(2)})
    >>> minopt.save("run.npz", state, step=7)
    >>> minopt.load("run.npz", like=state) == (state, 7)
    True
    """
    try:
        rule = optimizer_name(layout_and_root(like)[1].inner)
    except TypeError as error:
        raise TypeError(f"like must be a state: {error}. For weights, use load_params") from None
    # Checksums and evaluated weights can make a manifest more than twice that of a fresh state.
    room = 3 * len(json.dumps([rule, entry_types(like)]))
    with open_checkpoint(os.fspath(path), room) as (reader, contents):
        is_same = migrations.is_same_optimizer(contents.optimizer, rule)
        other = "" if is_same else f"it holds a state of {contents.optimizer}, not of {rule}"
        is_lost = contents.version < 3 and migrations.NEVER_WRITTEN not in reader
        lost = [migrations.NEVER_WRITTEN] if is_lost else []
        state = restore(like, contents.types, contents.checksums, reader.array, other, lost)
        return state, contents.step


@contextlib.contextmanager
def open_checkpoint(path: str, room: int) -> Iterator[tuple[archive.Reader, Manifest]]:
    """Opens a checkpoint, and yields its reader and its manifest.

    `room` is the size in bytes that the caller expects the manifest to stay within. A much larger
    one is refused unread. Errors in the block become `ValueError`s that name the file, except those
    of memory or of a device.
    """
    with open(path, "rb") as file:
        try:
            if (magic := file.read(2)) != b"PK":
                raise ValueError("it is no minopt checkpoint" if magic else "it is empty")
            # With more room, the error for a somewhat larger model can list the differences.
            limit = min(room + 2**20, manifest.LIMIT)
            reader = archive.Reader(migrations.without_comment(file), limit)
            yield reader, manifest.decode(reader.text(manifest.NAME))
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise  # The machine's fault, not the file's.
        except Exception as error:  # Damage makes zipfile, json and NumPy raise many kinds.
            cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
            raise ValueError(f"cannot load {path}: {cause}") from error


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
    types, checksums = {}, {}
    if manifest.NAME in arrays:
        try:
            contents = manifest.decode(np.asarray(arrays[manifest.NAME]).tobytes())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read the manifest among the arrays: {error}") from error
        checksums = {name: crc for name, crc in contents.checksums.items() if name not in given}
        types = {name: contents.types[name] for name in checksums}
    types |= {name: (x.dtype.name, x.shape) for name, x in given.items()}

    def read(name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        x = given[name]  # Raw bytes are viewed, and another byte order is converted.
        return x.view(dtype).copy() if x.dtype.name.startswith("void") else x.astype(dtype)

    return restore(like, types, checksums, read)
