"""The named arrays that a state is stored as: its entries."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import NUMERIC_TYPES, is_key, is_narrow
from .._base.checks import describe
from .._base.paths import leaf_paths
from .._state import flat
from .._state.host import to_numpy
from .._state.layout import Layout
from .._state.node import Node
from .._state.state import OptimizerState, layout_and_root, make_state
from .manifest import Type


@dataclasses.dataclass
class StoredArray:
    """One array of a state, and the entries that it holds."""

    array: Any
    names: list[str]
    shapes: tuple[flat.Shape, ...] | None = None  # Only for a shared buffer.

    def split(self, array: Any) -> list[Any]:
        return [array] if self.shapes is None else flat.split(array, self.shapes)

    def stored_type(self) -> jax.ShapeDtypeStruct:
        x = self.array
        if not isinstance(x, (*NUMERIC_TYPES, jax.ShapeDtypeStruct)):
            raise TypeError(f"{self.names[0]} must be an array to be stored, got {describe(x)}")
        if is_key(x):
            return jax.eval_shape(jax.random.key_data, x)
        return jax.ShapeDtypeStruct(np.shape(x), getattr(x, "dtype", None) or jnp.result_type(x))

    def pieces(self) -> list[np.ndarray]:
        """Its entries, each a view of the state's memory where that can be."""
        return self.split(to_numpy(self.array).astype(self.stored_type().dtype, copy=False))


def label(layout: Layout, n: int) -> str:
    """How the names of a leaf's entries begin."""
    # The master copy is float32, so only the name can tell the user's dtype.
    dtype = layout.leaves[n].dtype
    return layout.paths[n] + (f":{dtype}" if dtype and is_narrow(dtype) else "")


def _inside(where: str, group: str, child: Node) -> str:
    return f"{where}{f'{group!r}/' if group else ''}{child.maker_name or 'unnamed'}/"


def stored_arrays(layout: Layout, root: Node) -> list[StoredArray]:
    """A source for each leaf of the state, in the pytree's order."""

    def describe_arrays(value: Any, stems: list[str], shapes: Any = None) -> Any:
        arrays, structure = jax.tree.flatten(value)
        ends = [path.removesuffix(".") for path in leaf_paths(structure)] if arrays else []
        ends = [
            end + (f":{x.dtype}" if is_key(x) else "") for end, x in zip(ends, arrays, strict=True)
        ]
        return structure.unflatten(
            StoredArray(x, [stem + end for stem in stems], shapes)
            for x, end in zip(arrays, ends, strict=True)
        )

    def describe_slot(buffers: dict[str, Any], where: str) -> dict[str, Any]:
        found = {}
        for key, value in buffers.items():
            group = layout.leaf_indices[key]
            for array in jax.tree.leaves(value):
                layout.check(key, array)
            shapes = layout.shapes(key) if len(group) > 1 else None
            found[key] = describe_arrays(value, [label(layout, n) + where for n in group], shapes)
        return found

    def visit(node: Node, where: str) -> Node:
        inner = {
            group: visit(child, _inside(where, group, child))
            for group, child in node.children.items()
        }
        return node.with_children(inner).replace(
            slots={name: describe_slot(b, where + name) for name, b in node.slots.items()},
            counters={
                n: describe_arrays(c, [f"counters{where}{n}"]) for n, c in node.counters.items()
            },
        )

    return jax.tree.leaves(visit(root, "/"))


def entry_types(state: OptimizerState) -> dict[str, Type]:
    """The dtype and shape of each entry. The state may be abstract."""
    return {
        name: (piece.dtype.name, piece.shape)
        for source in stored_arrays(*layout_and_root(state))
        for name, piece in zip(source.names, source.split(source.stored_type()), strict=True)
    }


def checkpoint_entries(state: OptimizerState) -> Iterator[tuple[str, np.ndarray]]:
    """The entries one at a time, so that a device's arrays are not all on the host at once."""
    for source in stored_arrays(*layout_and_root(state)):
        yield from zip(source.names, source.pieces(), strict=True)


def frozen_part(state: OptimizerState) -> OptimizerState:
    """What has the entries of the weights that no rule moves, and no others."""
    layout, root = layout_and_root(state)
    return make_state(layout, Node(slots={"params": root.slots["params"]}))


def evaluated_slots(root: Node) -> list[list[str]]:
    """`eval_params` of a leaf is the sum of the first of these that it has, or else its weight.

    A slot is named as an entry is, without the leaf's label.
    """

    def visit(node: Node, where: str) -> Iterator[list[str]]:
        if node.evaluate:
            yield [where + name for name in node.evaluate]
        for group, child in node.children.items():
            yield from visit(child, _inside(where, group, child))

    return [*visit(root, "/"), *([["/evaluated"]] if root.slots.get("evaluated") else [])]
