"""Checkpoint files. docs/checkpoints.md describes the format."""

import itertools
import json
import os
import zipfile
from typing import Any, BinaryIO

import jax
import numpy as np

from .._base.checks import as_scalar, as_step, check_nonnegative, describe
from .._base.types import Step
from .._state.host import collector_paused, require_whole
from .._state.node import outline
from .._state.state import OptimizerState, open_state
from . import archive, atomic
from .state_dict import Type, assemble, differences, entries, types

FORMAT = "minopt checkpoint"
VERSION = 1
MANIFEST_LIMIT = 32 * 2**20

Path = str | os.PathLike[str]


def _as_path(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {describe(path)}")
    return os.fspath(path)


def save(path: Path, state: OptimizerState, step: Step) -> None:
    """Writes `state` and `step` to one `.npz` file at exactly `path`.

    The file is on disk when this returns. If it fails, an earlier file there is unchanged.
    A `path` that names a folder, a pipe or a device is refused.

    >>> minopt.save("run.npz", minopt.adam(0.1).init_fn({"w": jnp.ones(2)}), step=7)
    """
    path, (_, root) = _as_path(path), open_state(state)
    if root.inner.kind is None:
        raise TypeError(
            "this state does not know its rule, so it could not be loaded: pass "
            "like=opt_init(params) to pack_optimizer_state"
        )
    step = np.asarray(as_scalar("step", step)).item()
    check_nonnegative(step=step)
    for array in jax.tree.leaves(root):
        require_whole(array)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "step": step,
        "optimizer": outline(root.inner),
        "arrays": types(state),
    }
    text = json.dumps(manifest, allow_nan=False).encode()
    if len(text) > MANIFEST_LIMIT:
        raise ValueError(f"cannot save {path}: its manifest would exceed {MANIFEST_LIMIT} bytes")
    with atomic.replacing(path) as file:
        archive.write(file, itertools.chain([("manifest", np.array(text))], entries(state)))


@collector_paused()
def load(path: Path, like: OptimizerState) -> tuple[OptimizerState, Step]:
    """`(state, step)` from the file that `save` wrote at `path`. It runs no code from the file.

    `like` is a state of the same optimizer and parameters, perhaps from `jax.eval_shape`.
    It gives the result its buffers and shardings.

    >>> state = minopt.adam(0.1).init_fn({"w": jnp.ones(2)})
    >>> minopt.save("run.npz", state, step=7)
    >>> minopt.load("run.npz", like=state) == (state, 7)
    True
    """
    path, wanted = _as_path(path), types(like)
    with open(path, "rb") as file:
        try:
            return _read(file, like, wanted)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise  # The machine's fault, not the file's.
        except Exception as error:  # Damage makes zipfile, json and NumPy raise many kinds.
            cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
            raise ValueError(f"cannot load {path}: {cause}") from error


def _read(
    file: BinaryIO, like: OptimizerState, wanted: dict[str, Type]
) -> tuple[OptimizerState, Step]:
    if not (start := file.read(2)):
        raise ValueError("it is empty")
    if not zipfile.is_zipfile(file):
        raise ValueError(
            "it is truncated or damaged" if start == b"PK" else "it is no minopt checkpoint"
        )
    # There is room for a somewhat larger model, so that the error can list the differences.
    limit = min(
        2 * len(json.dumps([outline(open_state(like)[1].inner), wanted])) + 2**20, MANIFEST_LIMIT
    )
    too_large = f"its list of entries is larger than the limit of {limit} bytes for this `like`"
    if archive.directory_size(file) > 4 * limit:  # A member takes more room there.
        raise ValueError(too_large)
    reader = archive.Reader(file)
    if reader.size("manifest") > limit:
        raise ValueError(too_large)
    manifest: Any = json.loads(reader.text("manifest"))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("it is no minopt checkpoint")
    if manifest["version"] != VERSION:
        raise ValueError(
            f"it has format version {manifest['version']!r}, and this minopt reads version "
            f"{VERSION}: a newer minopt may open it"
        )
    reader.check_seal()
    found = {name: (dtype, tuple(shape)) for name, (dtype, shape) in manifest["arrays"].items()}
    problems = differences(wanted, found)
    if manifest["optimizer"] != (rule := outline(open_state(like)[1].inner)):
        raise ValueError(f"it holds a state of {manifest['optimizer']}, not of {rule}{problems}")
    if problems:
        raise ValueError(f"its entries differ from those of `like`{problems}")
    step = as_step(manifest["step"])
    for name, kind in wanted.items():
        reader.check_size(name, *kind)
    return assemble(like, lambda name: reader.array(name, *wanted[name])), step
