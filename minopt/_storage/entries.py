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


def _arrays_in(value: Any, prefixes: list[str], shapes: Any = None) -> Iterator[StoredArray]:
    """Yields the arrays of a counter or of a slot's buffer, either of which may be a pytree."""
    arrays, structure = jax.tree.flatten(value)
    for x, path in zip(arrays, leaf_paths(structure), strict=True):
        suffix = path.removesuffix(".") + (f":{x.dtype}" if is_key(x) else "")
        yield StoredArray(x, [prefix + suffix for prefix in prefixes], shapes)


def stored_arrays(layout: Layout, node: Node, node_path: str = "/") -> Iterator[StoredArray]:
    """Yields a `StoredArray` for each array of the state, in the order of `jax.tree.leaves`."""
    for group, child in sorted(node.children.items()):
        yield from stored_arrays(layout, child, _child_path(node_path, group, child))
    for name, buffers in sorted(node.slots.items()):
        for key, value in sorted(buffers.items()):
            for array in jax.tree.leaves(value):
                layout.check_buffer_length(key, array)
            prefixes = [label(layout, n) + node_path + name for n in layout.leaf_indices[key]]
            yield from _arrays_in(value, prefixes, layout.shapes(key) if prefixes[1:] else None)
    for name, counter in sorted(node.counters.items()):
        yield from _arrays_in(counter, [f"counters{node_path}{name}"])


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


def evaluated_slots(node: Node, node_path: str = "/") -> list[list[str]]:
    """Returns lists of slots that tell `load_params` how to compute `eval_params` from a file.

    A leaf's result is the sum of the first list whose slots it has, or else its weight. A slot is
    named as an entry is, without the leaf's label.
    """
    choices = [[node_path + name for name in node.evaluate]] if node.evaluate else []
    for group, child in node.children.items():
        choices += evaluated_slots(child, _child_path(node_path, group, child))
    if node_path == "/" and node.slots.get("evaluated"):
        choices.append(["/evaluated"])
    return choices
