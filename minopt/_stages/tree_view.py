"""Shows buffers to a wrapper or a whole-tree rule as the pytrees that its functions expect."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._arguments.kinds import Hyperparam, LeafOption
from .._arguments.recipe import BUILT_IN, Recipe
from .._numerics.arrays import shape_ends_with, widen_tree
from .._numerics.checks import describe
from .._numerics.mixing import SUMS
from .._numerics.paths import leaf_name
from .._numerics.types import Buffers
from .._state.array_states import SlotNames
from .._state.node import Node
from .context import StageContext
from .maker_arguments import MakerArguments
from .meshes import refuse_mixing
from .rule_checks import require_elementwise
from .stage import Stage


@dataclasses.dataclass
class TreeView:
    """Converts between buffers and the pytrees that a maker's functions see.

    Elementwise functions see the dict of buffers itself, which is faster. All others see the user's
    pytree, with None for the leaves of other groups, so that a reduction over one array never mixes
    the leaves of a shared buffer.
    """

    context: StageContext
    keys: list[str]  # The buffers that the functions see.
    elementwise: bool
    # In a wrapper's update, the gradients as its stage got them, and as its functions see them.
    original_grads: Buffers = dataclasses.field(default_factory=dict)
    widened_grads: Buffers = dataclasses.field(default_factory=dict)
    hidden_keys: tuple[str, ...] = ()  # Frozen buffers with no gradient, which are not shown.

    def to_tree(self, buffers: Buffers) -> Any:
        """Returns buffers as the pytree that the maker's functions see."""
        return buffers if self.elementwise else self.context.layout.tree(buffers)

    def to_buffers(self, tree: Any, what: str) -> Buffers:
        """Returns the buffers of a pytree from the maker's functions, after checking its shapes.

        `what` names the pytree in errors.
        """
        layout = self.context.layout
        if self.elementwise:
            if not isinstance(tree, dict) or not tree.keys() <= set(self.keys):
                raise TypeError(f"{what} must be a tree like the gradients, got {describe(tree)}")
            for key, value in tree.items():
                shapes = layout.shapes(key)
                flat_shape = (sum(layout.sizes(key)),)
                buffer_shape = shapes[0] if len(shapes) == 1 else flat_shape
                _check_trailing_shape(f"{what} of {leaf_name(key)}", value, buffer_shape)
            return tree
        try:
            values = layout.tree_def.flatten_up_to(tree)
        except ValueError as error:
            raise TypeError(f"{what} must be a tree like the gradients: {error}") from None
        for path, leaf, value in zip(layout.names, layout.leaves, values, strict=True):
            _check_trailing_shape(f"{what} of {path}", value, leaf.shape)
        return layout.join(values)

    def call_maker(self, template: Recipe, /, **wrapped: Any) -> Any:
        """Calls the maker once for the whole tree, and returns its functions.

        An argument whose kind lets it differ between leaves is passed as a pytree like the
        gradients, even if the user gave one number. `wrapped` holds a wrapper's `Inner`, under the
        name of its argument.
        """
        arguments, layout = MakerArguments(template, self.context), self.context.layout
        values = arguments.combined_with(arguments.for_tree(self.keys))
        # A leaf of the pytrees that the maker sees is known by a buffer's key or a leaf's position.
        if self.elementwise:
            by_leaf: dict[Any, Any] = {key: arguments.for_buffer(key) for key in self.keys}
        else:
            indices = [n for key in self.keys for n in layout.leaf_indices[key]]
            by_leaf = {n: arguments.for_leaf(n) for n in indices}
        by_leaf = {leaf: arguments.combined_with(x) if x else values for leaf, x in by_leaf.items()}
        for name, kind in template.maker.kinds.items():
            varies_by_leaf = isinstance(kind, Hyperparam) and kind.varies_by != "step"
            is_per_leaf = varies_by_leaf or isinstance(kind, LeafOption)
            if is_per_leaf and template.arguments[name] is not None:
                tree = {leaf: leaf_values[name] for leaf, leaf_values in by_leaf.items()}
                if not self.elementwise:
                    tree = layout.tree_def.unflatten(map(tree.get, range(len(layout.leaves))))
                values = values | {name: tree}
        return arguments.call_maker(values | wrapped)


def _check_trailing_shape(what: str, value: Any, shape: tuple[int, ...]) -> None:
    """Refuses a pytree unless each of its arrays has this shape, perhaps after leading axes."""
    for x in jax.tree.leaves(value):
        if not shape_ends_with(x, shape):
            raise TypeError(
                f"{what} has shape {jnp.shape(x)}, which does not end in the parameter's "
                f"{shape}. Keep anything else in a counter"
            )


@dataclasses.dataclass(eq=False)
class TreeStage(Stage):
    """The base of `Wrapper` and `TreeRule`. It converts between a node and an author's entries."""

    slots: SlotNames
    elementwise: bool
    evaluate: SlotNames = ()  # The slots whose sum is the weights to evaluate with.

    def _refuse_mixing(self, view: TreeView, node: Node, update: Callable[[], Any]) -> None:
        """Raises if `update` would mix the elements of a shard, or the leaves of a buffer."""
        refuse_mixing(node, view.context, view.keys, update)
        layout, maker = view.context.layout, self.template.maker
        shared = [key for key in view.keys if len(layout.leaf_indices[key]) > 1]
        # This takes a trace of its own, which minopt's makers are spared: their tests cover them.
        if self.elementwise and shared and maker.public is not BUILT_IN.get(maker.name):
            require_elementwise(node, jax.make_jaxpr(update)(), sum(layout.sizes(shared[0])), SUMS)

    def _entries_as_trees(self, view: TreeView, node: Node) -> dict[str, Any]:
        """Returns a node's counters, and its slots as pytrees in float32 at least."""
        slots = {name: view.to_tree(widen_tree(buffers)) for name, buffers in node.slots.items()}
        return slots | node.counters

    def _node_from_entries(self, view: TreeView, entries: Any) -> Node:
        """Returns a node with an author's entries. Those not declared as slots are counters."""
        if not isinstance(entries, dict) or not entries.keys() >= set(self.slots):
            raise TypeError(
                f"{self.template.maker.name} must return a dict with its slots {self.slots}, "
                f"got {list(entries) if isinstance(entries, dict) else describe(entries)}"
            )
        slots = {name: view.to_buffers(entries[name], f"the slot {name}") for name in self.slots}
        counters = {name: x for name, x in entries.items() if name not in slots}
        for name, x in counters.items():
            if type(x) is dict and x and x.keys() == set(view.keys):
                raise TypeError(f"{name!r} is a tree like the parameters: name it in slots")
        return Node(None, slots, counters, evaluate=self.evaluate)
