"""A state as flat, named NumPy arrays."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from .._base.arrays import NUMERIC, is_key, is_narrow
from .._base.checks import describe
from .._base.paths import leaf_paths
from .._state import flat
from .._state.host import to_numpy
from .._state.layout import Layout
from .._state.node import Node
from .._state.state import OptimizerState, make_state, open_state

# An entry's dtype and shape, as a manifest stores them.
Type = tuple[str, tuple[int, ...]]


@dataclasses.dataclass
class _Source:
    """One array of a state, and the entries that it holds."""

    array: Any
    names: list[str]
    shapes: tuple[flat.Shape, ...] | None = None  # Only for a shared buffer.

    def split(self, array: Any) -> list[Any]:
        return [array] if self.shapes is None else flat.split(array, self.shapes)

    def stored_type(self) -> jax.ShapeDtypeStruct:
        x = self.array
        if not isinstance(x, (*NUMERIC, jax.ShapeDtypeStruct)):
            raise TypeError(f"{self.names[0]} must be an array to be stored, got {describe(x)}")
        if is_key(x):
            return jax.eval_shape(jax.random.key_data, x)
        return jax.ShapeDtypeStruct(np.shape(x), getattr(x, "dtype", None) or jnp.result_type(x))


def _sources(layout: Layout, root: Node) -> list[_Source]:
    """A source for each leaf of the state, in the pytree's order."""

    def label(n: int) -> str:
        # The master copy is float32, so only the name can tell the user's dtype.
        dtype = layout.leaves[n].dtype
        return layout.paths[n] + (f":{dtype}" if dtype and is_narrow(dtype) else "")

    def describe_arrays(value: Any, stems: list[str], shapes: Any = None) -> Any:
        arrays, structure = jax.tree.flatten(value)
        ends = [path.removesuffix(".") for path in leaf_paths(structure)] if arrays else []
        ends = [
            end + (f":{x.dtype}" if is_key(x) else "") for end, x in zip(ends, arrays, strict=True)
        ]
        return structure.unflatten(
            _Source(x, [stem + end for stem in stems], shapes)
            for x, end in zip(arrays, ends, strict=True)
        )

    def describe_slot(buffers: dict[str, Any], where: str) -> dict[str, Any]:
        found = {}
        for key, value in buffers.items():
            group = layout.members[key]
            for array in jax.tree.leaves(value):
                layout.check(key, array)
            shapes = layout.shapes(key) if len(group) > 1 else None
            found[key] = describe_arrays(value, [label(n) + where for n in group], shapes)
        return found

    def visit(node: Node, where: str) -> Node:
        inner = {
            group: visit(
                child, f"{where}{f'{group!r}/' if group else ''}{child.kind or 'unnamed'}/"
            )
            for group, child in node.children.items()
        }
        return node.replace(
            inner=inner.get("") or inner or None,
            slots={name: describe_slot(b, where + name) for name, b in node.slots.items()},
            counters={
                n: describe_arrays(c, [f"counters{where}{n}"]) for n, c in node.counters.items()
            },
        )

    return jax.tree.leaves(visit(root, "/"))


def types(state: OptimizerState) -> dict[str, Type]:
    """The dtype and shape of each entry. The state may be abstract."""
    return {
        name: (piece.dtype.name, piece.shape)
        for source in _sources(*open_state(state))
        for name, piece in zip(source.names, source.split(source.stored_type()), strict=True)
    }


def entries(state: OptimizerState) -> Iterator[tuple[str, np.ndarray]]:
    """The entries one at a time, each a view of the state's memory where that can be."""
    for source in _sources(*open_state(state)):
        array = to_numpy(source.array).astype(source.stored_type().dtype, copy=False)
        yield from zip(source.names, source.split(array), strict=True)


def differences(wanted: Mapping[str, Type], found: Mapping[str, Type]) -> str:
    """Lines for an error message, or nothing."""

    def show(kind: Type) -> str:
        return f"{kind[0]}{list(kind[1])}"

    problems = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [str(name) for name in found if name not in wanted],
        "of another type": [
            f"{name} is {show(found[name])}, expected {show(kind)}"
            for name, kind in wanted.items()
            if found.get(name, kind) != kind
        ],
    }
    lines = [
        f"\n  {title}: {', '.join(names[:12])}"
        + (f" and {len(names) - 12} more" * (len(names) > 12))
        for title, names in problems.items()
        if names
    ]
    return "".join(lines)


def assemble(like: OptimizerState, read: Callable[[str], np.ndarray]) -> OptimizerState:
    """A state like `like`. `read` gives each entry as an array that nothing else holds."""
    layout, root = open_state(like)
    arrays = []
    for source in _sources(layout, root):
        pieces = [read(name) for name in source.names]
        value = flat.join_on_host(pieces, source.shapes) if source.shapes else pieces[0]
        arrays.append(_placed(value, source.array))
    return make_state(layout, jax.tree.structure(root).unflatten(arrays))


def _placed(value: Any, like: Any) -> Any:
    if isinstance(like, np.ndarray) and like.dtype != jax.dtypes.canonicalize_dtype(like.dtype):
        return value  # JAX would round it.
    if is_key(like):
        names: list[Any] = []
        jax.eval_shape(lambda key: names.append(jax.random.key_impl(key)), like)
        value = jax.random.wrap_key_data(value, impl=names[0])
    elif value.ndim == 0 and jax.typeof(like).weak_type:
        value = value.item()
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(mesh := getattr(sharding, "mesh", None), AbstractMesh):
        sharding = None if mesh.empty else like.sharding.spec  # On the mesh that is set now.
    return jax.device_put(value, sharding)


def state_dict(state: OptimizerState) -> dict[str, np.ndarray]:
    """A copy of the state as NumPy arrays, named by parameter path, rule and slot.

    The result is the same whatever buffers the state shares.

    >>> sorted(minopt.state_dict(minopt.rmsprop(0.1).init_fn({"w": jnp.ones(2)})))
    ["['w']/rmsprop/params", "['w']/rmsprop/v"]
    """
    return {name: array.copy() for name, array in entries(state)}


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
    wanted = types(like)
    given = {name: np.asarray(arrays[name]) for name in arrays if name != "manifest"}
    for name, x in given.items():
        # NumPy's own files keep bfloat16 as raw bytes.
        if name in wanted and x.dtype == f"V{np.dtype(wanted[name][0]).itemsize}":
            given[name] = x.view(wanted[name][0])
    if problems := differences(wanted, {k: (x.dtype.name, x.shape) for k, x in given.items()}):
        raise ValueError(f"the state dict's entries differ from those of `like`{problems}")
    return assemble(like, lambda name: given[name].astype(wanted[name][0]))
