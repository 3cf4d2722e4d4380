"""Checks stored entries against `like`, and builds a state from them."""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from .._base import workarounds
from .._base.arrays import is_key, is_traced
from .._state import flat
from .._state.state import OptimizerState, layout_and_root, make_state
from .archive import checksum
from .entries import StoredArray, entry_types, frozen_part, label, stored_arrays
from .manifest import Type


def expected_entries(
    like: OptimizerState, found: Container[str]
) -> tuple[OptimizerState, dict[str, Type]]:
    """`like` with the slot "evaluated" where `found` has it, and the entries that it needs.

    No fresh state has that slot. A frozen leaf needs no entry in it, even if it shares a
    buffer with one that has: it is evaluated as it is.
    """
    layout, root = layout_and_root(like)
    frozen, evaluated, optional = root.slots["params"], {}, set()
    for key, x in frozen.items():
        names = [label(layout, n) + "/evaluated" for n in layout.leaf_indices[key]]
        if layout.leaf(key).dtype and any(name in found for name in names):
            evaluated[key] = x
            optional.update(names)
    slots = {"params": frozen} | ({"evaluated": evaluated} if evaluated else {})
    like = make_state(layout, root.replace(slots=slots))
    return like, {
        k: kind for k, kind in entry_types(like).items() if k in found or k not in optional
    }


def describe_differences(wanted: Mapping[str, Type], found: Mapping[str, Type]) -> str:
    """Lines for an error message, or nothing."""

    def show(kind: Type) -> str:
        return f"{kind[0]}{list(kind[1])}"

    problems = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [str(name) for name in found if name not in wanted],
        "of another shape or dtype": [
            f"{name} is {show(found[name])}, expected {show(kind)}"
            for name, kind in wanted.items()
            if found.get(name, kind) != kind
        ],
    }
    lines = [
        f"\n  {title}: {', '.join(names[:6])}" + (f" and {len(names) - 6} more" * (len(names) > 6))
        for title, names in problems.items()
        if names
    ]
    return "".join(lines)


def check_left_out(source: StoredArray, checksums: Mapping[str, int]) -> None:
    """Refuses an array of `like` that cannot stand for the entries that a file left out."""
    x, names = source.array, [name for name in source.names if name in checksums]
    if not names:
        return
    advice = "it was saved with frozen=False, so `like` must hold the same frozen weights, but"
    abstract = isinstance(x, jax.ShapeDtypeStruct) or is_traced(x)
    if abstract or (isinstance(x, jax.Array) and x.is_deleted()):
        raise ValueError(f"{advice} {names[0]} is {'abstract' if abstract else 'deleted'}")
    for name, piece in zip(source.names, source.pieces(), strict=True):
        if name in checksums and checksum(piece) != checksums[name]:
            raise ValueError(f"{advice} {name} differs")


def build_state(
    like: OptimizerState,
    stored: Container[str],
    checksums: Mapping[str, int],
    read: Callable[[str], np.ndarray],
) -> OptimizerState:
    """A state like `like`, which gives the frozen leaves that have only `checksums`.

    `read` gives each `stored` entry as an array that nothing else holds.
    """
    if checksums:
        frozen = frozen_part(like)
        if others := checksums.keys() - entry_types(frozen).keys():
            raise ValueError(f"it leaves out {min(others)}, which is no frozen leaf")
        for source in stored_arrays(*layout_and_root(frozen)):
            check_left_out(source, checksums)

    def build(source: StoredArray) -> Any:
        # An evaluated weight that is not stored is the frozen one.
        names = [k if k in stored else re.sub("/evaluated$", "/params", k) for k in source.names]
        own = [] if all(name in stored for name in names) else source.pieces()
        pieces = [read(k) if k in stored else own[n].copy() for n, k in enumerate(names)]
        value: Any = flat.join_on_host(pieces, source.shapes) if source.shapes else pieces[0]
        if isinstance(source.array, np.ndarray):
            if value.dtype != jax.dtypes.canonicalize_dtype(value.dtype):
                return value  # JAX would round it.
        elif value.ndim == 0 and jax.typeof(source.array).weak_type:
            value = value.item()
        return device_put_like(value, source.array)

    layout, root = layout_and_root(like)
    arrays = map(build, stored_arrays(layout, root))
    return make_state(layout, jax.tree.structure(root).unflatten(arrays))


def device_put_like(value: Any, like: Any) -> jax.Array:
    """A stored array where `like` is, and as a key if that is one."""
    if is_key(like):
        names: list[Any] = []
        jax.eval_shape(lambda key: names.append(jax.random.key_impl(key)), like)
        value = jax.random.wrap_key_data(value, impl=names[0])
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(mesh := getattr(sharding, "mesh", None), AbstractMesh):
        # An abstract mesh has no devices. A new array has those of the mesh that is set now.
        current: Any = jnp.zeros(()).sharding
        sharding = None if mesh.empty else like.sharding.spec
        if sharding is not None and isinstance(current, NamedSharding):
            sharding = current.update(spec=sharding)
    return workarounds.device_put_without_gathering(value, sharding)
