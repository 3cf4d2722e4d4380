"""Checks stored entries against `like`, and builds a state from them."""

import re
from collections.abc import Callable, Collection, Mapping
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


def _expected_entries(
    like: OptimizerState, stored_names: Collection[str]
) -> tuple[OptimizerState, dict[str, Type]]:
    """Returns `like`, extended to match what was stored, and the types of its entries.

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
    return like, {k: x for k, x in types.items() if k in stored_names or k not in optional}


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


def restore(
    like: OptimizerState,
    types: Mapping[str, Type],
    checksums: Mapping[str, int],
    read: Callable[[str, str, tuple[int, ...]], np.ndarray],
    mismatch: str = "",
    lost: Collection[str] = (),
) -> OptimizerState:
    """Returns a state with the structure and shardings of `like`, and the stored values.

    Args:
        types: those of the stored entries. It raises unless they fit `like`.
        checksums: of the frozen weights that are to come from `like`.
        read: gives an entry by its name, dtype and shape, as an array that nothing else holds.
        mismatch: a difference from `like` that the caller has found already.
        lost: the entries that are listed but were never written. They come from `like`.
    """
    like, expected = _expected_entries(like, types)
    entries = migrations.entries_of_file(types, expected)
    actual = {k: expected[k] if old is None else types[old] for k, old in entries.sources.items()}
    for name in actual.keys() & expected.keys():  # NumPy's own files keep bfloat16 as raw bytes.
        if actual[name][0] == f"void{8 * np.dtype(expected[name][0]).itemsize}":
            actual[name] = expected[name][0], actual[name][1]
    if (problems := describe_differences(expected, actual)) or mismatch:
        raise ValueError(
            f"{mismatch or 'the stored entries differ from those of `like`'}{problems}\n"
            "To go on with another optimizer or model, load into a state like the one that was "
            "saved, and then use minopt.carry_over(state, like)"
        )
    stored = {k: old for k, old in entries.sources.items() if k not in checksums and k not in lost}
    if checksums:
        frozen = frozen_weights_only(like)
        if not_frozen := checksums.keys() - entry_types(frozen).keys():
            raise ValueError(f"it leaves out {min(not_frozen)}, which is no frozen leaf")
        for source in stored_arrays(*layout_and_root(frozen)):
            check_left_out(source, checksums)

    def value_of(name: str) -> np.ndarray:
        dtype, shape = expected[name]
        if old_name := stored[name]:
            return read(old_name, dtype, shape)
        return entries.count(name, shape, lambda counter: read(counter, "int32", shape))

    def restore_array(source: StoredArray) -> Any:
        # An evaluated weight that is not stored is the frozen one.
        names = [
            name if name in stored else re.sub("/evaluated$", "/params", name)
            for name in source.names
        ]
        own = [] if all(name in stored for name in names) else source.pieces()
        pieces = [value_of(k) if k in stored else own[n].copy() for n, k in enumerate(names)]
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
