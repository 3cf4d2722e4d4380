"""The weights of a checkpoint, found by the names of its entries, with no optimizer."""

import functools
import json
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import as_strongly_typed, is_key
from .._numerics.checks import as_flag
from .._numerics.coding import BLOCK, Coded, decode_tree
from .._numerics.paths import leaf_name, leaf_paths
from .._numerics.types import Params
from .._stages.optax_states import FROM_OPTAX
from .._state.state import OptimizerState
from .archive import Reader
from .checkpoint import Path, open_checkpoint
from .entries import StoredArray
from .manifest import LIMIT as MANIFEST_LIMIT
from .manifest import Manifest, Type
from .restore import check_left_out, describe_differences, device_put_like

_WEIGHT = re.compile(r"/params(?::(key<.*>))?$")
_BOX = ".value"  # What a box of Flax adds to a path.


def load_params(path: Path, like: Params, *, evaluate: bool = False) -> Params:
    """The weights in the file that `save` wrote at `path`. It reads no other arrays.

    `like` is a tree of parameters, which gives the result its shardings. It may be abstract,
    but for the frozen leaves that the file lacks. With `evaluate`, the result is what
    `eval_params` would give. A leaf or a subtree of `like` that is `...` is neither read nor
    checked, and comes back as `...`. Flax's boxes may be in the file or in `like` alone, and a
    float32 leaf gets the master copy of one that was trained in half precision.

    >>> minopt.save("run.npz", minopt.adam(0.1).init_fn({"w": jnp.ones(2)}), step=7)
    >>> minopt.load_params("run.npz", like={"w": jax.ShapeDtypeStruct((2,), "float32")})
    {'w': Array([1., 1.], dtype=float32)}
    """
    path, evaluate = os.fspath(path), as_flag(evaluate=evaluate)
    if isinstance(like, OptimizerState):
        raise TypeError("like must be a tree of parameters: a whole state is opened with load")
    values, tree_def = jax.tree.flatten(like)
    paths = leaf_paths(tree_def)
    leaves = {leaf: x for leaf, x in zip(paths, values, strict=True) if x is not ...}
    skipped = set(paths) - leaves.keys()
    wanted = {leaf: _wanted_type(leaf, x) for leaf, x in leaves.items()}
    # The optimizer is not known, so there is room for 32 entries of long names for each leaf.
    # A part that is skipped may have any number of leaves.
    room = MANIFEST_LIMIT if skipped else 32 * (len(json.dumps(wanted)) + 100 * len(wanted))
    with open_checkpoint(path, room) as (reader, manifest):
        weights = _find_weights(manifest, wanted, skipped)
        if (choices := manifest.evaluate if evaluate else []) is None:
            raise ValueError(
                "an earlier minopt wrote it, so it does not say which weights to evaluate with: "
                "use eval_params(load(path, like)[0]), or load it and save it again"
            )
        sums = {leaf: _entries_to_add(manifest, *weights[leaf], choices) for leaf in leaves}
        for leaf, (name, *_) in sums.items():
            node = name.removeprefix(weights[leaf][0]).removesuffix("params")
            if evaluate and f"counters{node}weight_sum" in manifest.types and FROM_OPTAX in node:
                raise ValueError("only optax can compute its Schedule-Free's average: use load")
            if name in manifest.checksums:
                leaves[leaf] = _as_get_params_gives(leaves[leaf])
                check_left_out(StoredArray(leaves[leaf], [name]), manifest.checksums)

        def read(leaf: str) -> jax.Array:
            if sums[leaf][0] in manifest.checksums:
                return leaves[leaf]
            value = _read_sum(reader, manifest, sums[leaf], manifest.types[weights[leaf][1]])
            if not is_key(leaves[leaf]):
                value = value.astype(wanted[leaf][0], copy=False)
            # Waiting frees the host's copy before the next one is read.
            return device_put_like(value, leaves[leaf]).block_until_ready()

        return tree_def.unflatten(... if leaf in skipped else read(leaf) for leaf in paths)


def _wanted_type(leaf: str, x: Any) -> Type:
    """Returns the dtype that `opt_init` would see for a leaf of `like`, and its stored shape."""
    stored = StoredArray(x, [leaf]).stored_type()
    dtype = x.dtype if is_key(x) else jax.dtypes.canonicalize_dtype(stored.dtype)
    return str(dtype), stored.shape


def _as_get_params_gives(x: Any) -> Any:
    """Returns a frozen leaf of `like` as a JAX array, or as it is if it has no values."""
    lacks_values = isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "is_deleted", bool)()
    return x if lacks_values else as_strongly_typed(x)


def _is_inside(name: str, paths: set[str]) -> bool:
    """Returns whether an entry belongs to a leaf at or below one of these paths."""
    starts = (name[: mark.start()] for mark in re.finditer(r"[\[.:/]", name))
    return "." in paths or not paths.isdisjoint(starts)


def _find_weights(
    manifest: Manifest, wanted: dict[str, Type], skipped: set[str]
) -> dict[str, tuple[str, str]]:
    """Returns, by each leaf's path, how its entries' names begin and the name of its weights.

    A file whose weights differ from the `wanted` ones in path, shape or dtype is refused.
    What lies below a `skipped` path is ignored.
    """
    weights, stored_types, known = {}, {}, set()
    spellings = {leaf.removesuffix(_BOX) + box: leaf for leaf in wanted for box in ("", _BOX)}
    spellings |= {leaf: leaf for leaf in wanted}
    for name, (dtype, shape) in manifest.types.items():
        # A path may hold these characters too.
        starts = (name[: mark.start()] for mark in re.finditer("[:/]", name))
        start = next((start for start in starts if start in spellings), name)
        leaf = spellings.get(start, name)
        if leaf not in wanted and skipped and _is_inside(name, skipped):
            continue
        known.add(leaf)
        if (weight := _WEIGHT.search(name)) and not name.startswith("counters/"):
            suffix = name[len(start) :].partition("/")[0]  # Such as ":bfloat16".
            weights[leaf] = start + suffix, name
            is_widened = suffix and wanted.get(leaf) == ("float32", shape)
            users_dtype = weight[1] or suffix[1:] or dtype
            stored_types[leaf] = "float32" if is_widened else users_dtype, shape
    if hidden := [leaf for leaf in wanted if leaf in known and leaf not in weights]:
        raise ValueError(
            f"only the get_params of {manifest.optimizer} can find the weights of "
            f"{leaf_name(hidden[0])}: use get_params(load(path, like)[0])"
        )
    if problems := describe_differences(wanted, stored_types):
        raise ValueError(f"its weights differ from those of `like`{problems}")
    return weights


def _entries_to_add(
    manifest: Manifest, label: str, weight: str, choices: list[list[str]]
) -> list[str]:
    """Returns the names of the entries whose sum is the result for one leaf.

    That is the first of the manifest's `choices` which the leaf has, or else its weights.
    """
    for first, *others in choices:
        if label + first in manifest.types or f"{label}{first}.codes" in manifest.types:
            return [label + slot for slot in (first, *others)]
    return [weight]


def _read_sum(reader: Reader, manifest: Manifest, names: list[str], kind: Type) -> np.ndarray:
    """Reads some entries, and returns their sum in the type that their leaf's weights have."""
    dtype, shape = kind

    def read(name: str, shape: tuple[int, ...]) -> Any:
        stored = manifest.types[name][0]
        if not (jnp.issubdtype(stored, jnp.number) or stored == "bool"):
            raise ValueError(f"its {name} holds no numbers")
        return reader.array(name, stored, shape)

    def term(name: str) -> np.ndarray:
        if name in manifest.types:
            return read(name, shape).astype(dtype, copy=False)
        scales = None
        if f"{name}.scales" in manifest.types:
            scales = read(f"{name}.scales", (*shape[:-1], -(-shape[-1] // BLOCK)))
        return np.asarray(decode_tree(Coded(read(f"{name}.codes", shape), scales)), dtype)

    return functools.reduce(np.add, map(term, names))
