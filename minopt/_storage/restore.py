"""Checks stored entries against `like`, and builds a state from them."""

import re
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from .._numerics import workarounds
from .._numerics.arrays import is_key, is_traced
from .._state import flat
from .._state.state import OptimizerState, layout_and_root, make_state
from . import migrations
from .archive import checksum
from .entries import StoredArray, entry_types, frozen_weights_only, label, stored_arrays
from .manifest import Type


def expected_entries(
    like: OptimizerState, stored_names: Collection[str]
) -> tuple[OptimizerState, dict[str, Type], migrations.Entries]:
    """Returns `like`, extended to match what was stored, its entries' types, and their sources.

    The slot "evaluated" holds what `eval_params` gave for leaves that `carry_over` has since
    frozen. No fresh state has it, so it is added to `like` for the buffers that have it among
    `stored_names`. A frozen leaf needs no entry in it, even if it shares a buffer with one that
    has: such a leaf is evaluated as it is.
    """
    layout, root = layout_and_root(like)
    frozen, evaluated, optional = root.slots["params"], {}, set()
    for key, x in frozen.items():
        names = [label(layout, n) + "/evaluated" for n in layout.leaf_indices[key]]
        if layout.first_leaf(key).dtype and any(name in stored_names for name in names):
            evaluated[key] = x
            optional.update(names)
    slots = {"params": frozen} | ({"evaluated": evaluated} if evaluated else {})
    like = make_state(layout, root.replace(slots=slots))
    types = entry_types(like)
    types = {name: types[name] for name in types if name in stored_names or name not in optional}
    return like, types, migrations.entries_of_file(stored_names, types)


def current_types(
    entries: migrations.Entries, stored: Mapping[str, Type], expected: Mapping[str, Type]
) -> dict[str, Type]:
    """Returns the types of the stored entries by today's names, with the counts to be made."""
    return {
        name: expected[name] if source is None else stored[source]
        for name, source in entries.sources.items()
    }


def describe_differences(expected: Mapping[str, Type], actual: Mapping[str, Type]) -> str:
    """Returns lines for an error that list missing, unexpected and mismatched entries, or ""."""

    def show(entry_type: Type) -> str:
        return f"{entry_type[0]}{list(entry_type[1])}"

    problems = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [str(name) for name in actual if name not in expected],
        "of another shape or dtype": [
            f"{name} is {show(actual[name])}, expected {show(entry_type)}"
            for name, entry_type in expected.items()
            if actual.get(name, entry_type) != entry_type
        ],
    }
    lines = []
    for title, names in problems.items():
        if names:
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            lines.append(f"\n  {title}: {', '.join(names[:6])}{more}")
    return "".join(lines)


def check_left_out(source: StoredArray, checksums: Mapping[str, int]) -> None:
    """Raises unless this array of `like` has the values whose checksums a file has in their place.

    `save(frozen=False)` leaves out the frozen weights, so `like` must supply the very same ones.
    """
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
    """Returns a state with the structure and shardings of `like`, and the stored values.

    `read` returns each entry that is in `stored`, as an array that nothing else holds. Any other
    entry is copied from `like`, so the caller must first check that none is missing by mistake.
    The frozen weights that have only `checksums` are checked against those. A missing "evaluated"
    entry takes the value of its leaf's weights.
    """
    if checksums:
        frozen = frozen_weights_only(like)
        if not_frozen := checksums.keys() - entry_types(frozen).keys():
            raise ValueError(f"it leaves out {min(not_frozen)}, which is no frozen leaf")
        for source in stored_arrays(*layout_and_root(frozen)):
            check_left_out(source, checksums)

    def restore_array(source: StoredArray) -> Any:
        # An evaluated weight that is not stored is the frozen one.
        names = [
            name if name in stored else re.sub("/evaluated$", "/params", name)
            for name in source.names
        ]
        like_pieces = [] if all(name in stored for name in names) else source.pieces()
        pieces = [
            read(name) if name in stored else like_pieces[n].copy() for n, name in enumerate(names)
        ]
        value: Any = flat.join_on_host(pieces, source.shapes) if source.shapes else pieces[0]
        if isinstance(source.array, np.ndarray):
            if value.dtype != jax.dtypes.canonicalize_dtype(value.dtype):
                return value.copy()  # JAX would round it.
        elif value.ndim == 0 and jax.typeof(source.array).weak_type:
            value = value.item()  # A Python number is weakly typed too.
        return device_put_like(value, source.array)

    layout, root = layout_and_root(like)
    arrays = map(restore_array, stored_arrays(layout, root))
    return make_state(layout, jax.tree.structure(root).unflatten(arrays))


def device_put_like(value: Any, like: Any) -> jax.Array:
    """Returns a host value as a JAX array with the sharding of `like`, and as a key if that is."""
    if is_key(like):
        # `like` may be abstract, and `key_impl` takes only a key or its tracer.
        implementations: list[Any] = []
        jax.eval_shape(lambda key: implementations.append(jax.random.key_impl(key)), like)
        value = jax.random.wrap_key_data(value, impl=implementations[0])
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(mesh := getattr(sharding, "mesh", None), AbstractMesh):
        # An abstract mesh has no devices. A new array has those of the mesh that is set now.
        current: Any = jnp.zeros(()).sharding
        sharding = None if mesh.empty else like.sharding.spec
        if sharding is not None and isinstance(current, NamedSharding):
            sharding = current.update(spec=sharding)
    return workarounds.device_put_without_gathering(value, sharding)
