"""Lifts a rule with `whole_tree=True` to a stage."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax

from .._numerics.arrays import as_strongly_typed, widen_tree
from .._numerics.checks import describe
from .._numerics.types import Buffers
from .._state.array_states import SlotNames, to_array_state, to_entries
from .._state.node import Node
from .array_rule import i_of_rule
from .context import StageContext
from .stage import stored_like
from .tree_view import TreeStage, TreeView


@dataclasses.dataclass(eq=False)
class TreeRule(TreeStage):
    """Runs a rule whose `(init, update, get_params)` take whole pytrees in place of arrays.

    The author's state is a tuple of the slots and then the counters.
    """

    entry_names: SlotNames = ()  # The slots and then the counters.

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        """Lets any leaves share a buffer, since the view can split them."""
        return [True] * len(context.layout.leaves)

    def start(self, context: StageContext, params: Buffers) -> Node:
        """Returns a node with the state from the author's `init`."""
        view = TreeView(context, list(params), self.elementwise)
        param_tree = view.to_tree(params)
        init = view.call_maker(self.template)[0]
        return as_strongly_typed(self._to_node(view, init(param_tree), param_tree))

    def _to_node(self, view: TreeView, state: Any, like: Any) -> Node:
        """Returns a node that holds the author's state. `like` has the parameters' structure."""
        names = self.entry_names
        entries = to_entries(names, (state,) if _is_unwrapped_entry(names, state, like) else state)
        return self._node_from_entries(view, entries).replace(form=names)

    def _view_functions_and_state(
        self, context: StageContext, node: Node
    ) -> tuple[TreeView, Any, Any]:
        """Returns a view of the node's buffers, the author's functions, and the state they take.

        The author's `init` is traced to learn which container they keep their state in.
        """
        if node.slot_order != self.entry_names:
            raise TypeError(f"{node.maker_name} was given a state made by another rule of its name")
        view = TreeView(context, list(node.slots["params"]), self.elementwise)
        functions = view.call_maker(self.template)
        entries = self._entries_as_trees(view, node)
        fresh_state = jax.eval_shape(functions[0], entries["params"])
        is_unwrapped = _is_unwrapped_entry(self.entry_names, fresh_state, entries["params"])
        like = None if is_unwrapped else fresh_state
        return view, functions, to_array_state(self.entry_names, entries, like)

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update`."""
        view, (_, update, _), state = self._view_functions_and_state(context, node)
        grad_tree = view.to_tree(widen_tree(grads))
        i = i_of_rule(self.template, context)
        self._refuse_mixing(view, node, lambda: update(i, grad_tree, state))
        new = self._to_node(view, update(i, grad_tree, state), grad_tree)
        return node.with_entries(stored_like(node.entries, new.entries, context))

    def weights(self, context: StageContext, node: Node) -> Buffers:
        """Returns the buffers of what the author's `get_params` gives."""
        view, (_, _, get_params), state = self._view_functions_and_state(context, node)
        return view.to_buffers(get_params(state), "the weights")


class SelfNamingRule(TreeRule):
    """Runs a whole-tree rule whose state is a dict of slots and a dict of counters.

    No leaves share a buffer, so a slot may hold any pytree for a leaf, or None.
    """

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        """Lets no leaves share a buffer."""
        return [None] * len(context.layout.leaves)

    def _to_node(self, view: TreeView, state: Any, like: Any) -> Node:
        """Returns a node that holds the author's state."""
        match state:
            case ({"params": _} as slots, dict(counters)):
                layout, names = view.context.layout, sorted(slots.keys() - {"params"})
                buffers = {
                    k: layout.join(layout.tree_def.flatten_up_to(x)) for k, x in slots.items()
                }
                return Node(None, buffers, counters, form=("params", *names, *sorted(counters)))
        raise TypeError(
            f"without slots=, the state of {self.template.maker.name} must be a dict of slots, "
            f'with "params" among them, and a dict of counters, got {describe(state)}'
        )

    def _view_functions_and_state(self, context: StageContext, node: Node) -> Any:
        """Returns a view of the node's buffers, the author's functions, and the two dicts."""
        view = TreeView(context, list(node.slots["params"]), self.elementwise)
        slots = {name: view.to_tree(widen_tree(x)) for name, x in node.slots.items()}
        return view, view.call_maker(self.template), (slots, node.without_counts().counters)


def _is_unwrapped_entry(names: SlotNames, state: Any, like: Any) -> bool:
    """Returns whether a rule with one entry has the state `params`, and not `(params,)`.

    The parameters may be a tuple of one themselves, so the state is compared with `like`, which has
    their structure.
    """
    is_tuple_of_one = isinstance(state, tuple | list) and len(state) == 1
    is_like_params = jax.tree.structure(state) == jax.tree.structure(like)
    return len(names) == 1 and (is_like_params or not is_tuple_of_one)
