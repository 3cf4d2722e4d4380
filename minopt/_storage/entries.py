"""Names the arrays that a state is stored as, which are called its entries.

There is an entry for each parameter in each slot, such as `['w']/adam/m`, and one for each counter.
Shared buffers are split, so what is stored does not depend on the layout.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import NUMERIC_TYPES, is_key, is_narrow
from .._numerics.checks import describe
from .._numerics.paths import leaf_paths
from .._state import flat
from .._state.host import to_numpy
from .._state.layout import Layout
from .._state.node import Node
from .._state.state import OptimizerState, layout_and_root, make_state
from .manifest import Type


@dataclasses.dataclass
class StoredArray:
    """One array of a state, with the names of the entries that it is stored as."""

    array: Any
    names: list[str]  # One for each leaf in the buffer, or one for a counter.
    shapes: tuple[flat.Shape, ...] | None = None  # Only for a shared buffer.

    def split(self, array: Any) -> list[Any]:
        """Returns a piece for each entry, from `array`, which is this one's value or its type."""
        return [array] if self.shapes is None else flat.split(array, self.shapes)

    def stored_type(self) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of the whole array as stored: for a PRNG key, its data's."""
        x = self.array
        if not isinstance(x, (*NUMERIC_TYPES, jax.ShapeDtypeStruct)):
            raise TypeError(f"{self.names[0]} must be an array to be stored, got {describe(x)}")
        if is_key(x):
            return jax.eval_shape(jax.random.key_data, x)
        return jax.ShapeDtypeStruct(np.shape(x), getattr(x, "dtype", None) or jnp.result_type(x))

    def pieces(self) -> list[np.ndarray]:
        """Returns the entries' values on the host, as views of the state's memory if possible."""
        return self.split(to_numpy(self.array).astype(self.stored_type().dtype, copy=False))


def label(layout: Layout, n: int) -> str:
    """Returns the start of the names of leaf `n`'s entries: its path, and its dtype if narrow."""
    # The master copy is float32, so only the name can tell the user's dtype.
    dtype = layout.leaves[n].dtype
    return layout.paths[n] + (f":{dtype}" if dtype and is_narrow(dtype) else "")


def _child_path(node_path: str, group: str, child: Node) -> str:
    """Returns the path of a child node in entries' names, such as `/partition/'head'/adam/`."""
    group_prefix = f"{group!r}/" if group else ""
    return f"{node_path}{group_prefix}{child.maker_name or 'unnamed'}/"


def stored_arrays(layout: Layout, root: Node) -> list[StoredArray]:
    """Returns a `StoredArray` for each array of the state, in the order of `jax.tree.leaves`."""

    def describe_arrays(value: Any, prefixes: list[str], shapes: Any = None) -> Any:
        """Returns the pytree `value` with a `StoredArray` in place of each array."""
        arrays, structure = jax.tree.flatten(value)
        suffixes = [path.removesuffix(".") for path in leaf_paths(structure)] if arrays else []
        key_types = [f":{x.dtype}" if is_key(x) else "" for x in arrays]
        suffixes = [suffix + key_type for suffix, key_type in zip(suffixes, key_types, strict=True)]
        return structure.unflatten(
            StoredArray(x, [prefix + suffix for prefix in prefixes], shapes)
            for x, suffix in zip(arrays, suffixes, strict=True)
        )

    def describe_slot(buffers: dict[str, Any], slot_path: str) -> dict[str, Any]:
        described = {}
        for key, value in buffers.items():
            group = layout.leaf_indices[key]
            for array in jax.tree.leaves(value):
                layout.check_buffer_length(key, array)
            shapes = layout.shapes(key) if len(group) > 1 else None
            described[key] = describe_arrays(
                value, [label(layout, n) + slot_path for n in group], shapes
            )
        return described

    def describe_node(node: Node, node_path: str) -> Node:
        inner = {
            group: describe_node(child, _child_path(node_path, group, child))
            for group, child in node.children.items()
        }
        return node.with_children(inner).replace(
            slots={
                name: describe_slot(buffers, node_path + name)
                for name, buffers in node.slots.items()
            },
            counters={
                name: describe_arrays(counter, [f"counters{node_path}{name}"])
                for name, counter in node.counters.items()
            },
        )

    return jax.tree.leaves(describe_node(root, "/"))


def entry_types(state: OptimizerState) -> dict[str, Type]:
    """Returns the dtype and shape of each entry, by name. The state may be abstract."""
    return {
        name: (piece.dtype.name, piece.shape)
        for stored in stored_arrays(*layout_and_root(state))
        for name, piece in zip(stored.names, stored.split(stored.stored_type()), strict=True)
    }


def checkpoint_entries(state: OptimizerState) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the value of each entry.

    Arrays are fetched one at a time, so that a device's arrays are never all on the host at once.
    """
    for stored in stored_arrays(*layout_and_root(state)):
        yield from zip(stored.names, stored.pieces(), strict=True)


def frozen_weights_only(state: OptimizerState) -> OptimizerState:
    """Returns a state whose only entries are the weights in `state` that no rule moves."""
    layout, root = layout_and_root(state)
    return make_state(layout, Node(slots={"params": root.slots["params"]}))


def evaluated_slots(root: Node) -> list[list[str]]:
    """Returns lists of slots that tell `load_params` how to compute `eval_params` from a file.

    A leaf's result is the sum of the first list whose slots it has, or else its weight. A slot is
    named as an entry is, without the leaf's label.
    """

    def visit(node: Node, node_path: str) -> Iterator[list[str]]:
        if node.evaluate:
            yield [node_path + name for name in node.evaluate]
        for group, child in node.children.items():
            yield from visit(child, _child_path(node_path, group, child))

    choices = list(visit(root, "/"))
    if root.slots.get("evaluated"):
        choices.append(["/evaluated"])
    return choices
