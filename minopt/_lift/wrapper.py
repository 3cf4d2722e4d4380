"""Lifts functions on whole pytrees to a stage: wrappers, and rules with `whole_tree=True`.

Both keep *entries*, which are slots and counters by name. The stage shows a node's entries to the
author's functions as pytrees, through a `TreeView`, and stores what they return in a new node.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import as_strongly_typed, match_dtypes, widen, widen_tree
from .._base.checks import describe
from .._base.types import Buffers, State
from .._recipes.recipe import Recipe
from .._recipes.stage import Stage, StageContext, same_tag_for_all
from .._recipes.template import period_of
from .._state.array_states import SlotNames, check_structure, to_array_state, to_entries
from .._state.clocks import FRESH, time_of
from .._state.node import Node
from . import shards
from .inner import Inner
from .rule import i_of_rule
from .trees import TreeView

Own = dict[str, Any]  # A wrapper's slots and counters.
WrapperPair = tuple[Callable[..., tuple[State, Own]], Callable[..., tuple[State, Own]]]


@dataclasses.dataclass
class _TreeStage:
    """The base of `Wrapper` and `TreeRule`. It converts between a node and an author's entries."""

    template: Recipe
    slots: SlotNames
    elementwise: bool
    evaluate: SlotNames = ()  # The slots whose sum is the weights to evaluate with.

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

    def _store_entries(self, view: TreeView, entries: Any, node: Node) -> Node:
        """Returns `node` with an update's entries, which must keep its structure and shapes.

        They are cast to the dtypes that `node` has.
        """
        new = check_structure(self._node_from_entries(view, entries).entries, node.entries)
        return node.with_entries(match_dtypes(new, node.entries, view.context.call_count))


@dataclasses.dataclass
class Wrapper(_TreeStage):
    """Runs the `(init, update)` of a `@wrapper` around the stage of the optimizer inside it."""

    def stage(self) -> Stage:
        """Returns this wrapper as a stage. Its weights and sharing tags are the inner stage's."""
        inner = self.template.inner[""].built
        return inner._replace(
            init=self.init,
            update=self.update,
            params=lambda context, node: inner.params(context, node.inner),
        )

    def _functions(self, view: TreeView, is_idle: bool = False) -> Any:
        """Calls the maker with an `Inner` as its first argument, and returns `(init, update)`.

        If that `is_idle`, its updates do nothing, so a trace shows only the wrapper's own work.
        """
        first_argument = next(iter(self.template.arguments))
        inner = Inner(self.template, view, is_idle)
        return view.call_maker(self.template, **{first_argument: inner})

    def _check_result(self, result: Any) -> tuple[Node, Any]:
        """Returns what an author's function returned, if that is `(inner state, entries)`."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Node)):
            raise TypeError(
                f"the functions of {self.template.maker.name} must return the inner state and "
                f"a dict, got {describe(result)}"
            )
        return result

    def init(self, context: StageContext, params: Buffers) -> Node:
        """Returns a node with the entries from the author's `init`, around the inner node."""
        view = TreeView(context, list(params), self.elementwise)
        init = self._functions(view)[0]
        inner_node, entries = self._check_result(init(view.to_tree(params)))
        node = as_strongly_typed(self._node_from_entries(view, entries))
        if (clock := self.template.maker.roles.clock) and clock not in node.counters:
            raise ValueError(f"the clock {clock!r} is none of the counters {list(node.counters)}")
        if clock and self.template.maker.roles.period:
            node = node.with_counters({clock: jnp.zeros_like(node.counters[clock]) + FRESH})
        return node.replace(inner=inner_node)

    def _check_nesting(self, node: Node) -> None:
        """Refuses the two places in which a wrapper that drops bad gradients cannot do its job.

        One is inside a moving average of the gradients. A wrapper with a clock is none, since it
        clears its moment at each tick. The other is outside the average over replicas.
        """
        name = node.maker_name
        if not node.roles.clock and any(node.role(slot) == "moment" for slot in node.slots):
            for guard in (
                part.maker_name for part in node.walk() if "should_skip" in part.counters
            ):
                raise TypeError(
                    f"{name} would keep a bad gradient that {guard} then drops, and spoil all "
                    f"later ones: write {guard}({name}(...)). carry_over converts a state"
                )
        if "should_skip" in node.counters and shards.replica_axes(self.template.inner[""]):
            raise TypeError(
                f"{name} would judge each replica's gradient before they are averaged, so one "
                f"could skip while the others wait for it: write all_reduce({name}(...), axis_name)"
            )

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update`, which itself calls `inner.update`."""
        if clock := self.template.maker.roles.clock:
            stored = node.counters[clock]
            time = time_of(stored, context.step, period_of(self.template))
            node = node.with_counters({clock: jnp.asarray(time, stored.dtype)})
            context = context._replace(step=node.counters[clock], update_count=None)
        self._check_nesting(node)
        widened, keys_with_slots = widen_tree(grads), node.buffer_keys
        # A frozen buffer with no gradient is hidden from a sparse wrapper that has no slot for it.
        # Any other wrapper sees zeros.
        for key in (key for key, g in grads.items() if g is None):
            if key in keys_with_slots or not self.template.maker.roles.sparse:
                widened[key] = jnp.zeros_like(widen(context.fixed_weights[key]))
            else:
                del widened[key]
        hidden_keys = tuple(key for key in grads if key not in widened)
        shown_keys = [key for key in grads if key in widened]
        view = TreeView(context, shown_keys, self.elementwise, grads, widened, hidden_keys)

        def run(is_idle: bool = False) -> Any:
            update, entries = self._functions(view, is_idle)[1], self._entries_as_trees(view, node)
            return update(context.step, view.to_tree(widened), node.inner, entries)

        shards.refuse_mixing(node, context, shown_keys, lambda: self._check_result(run(True)))
        inner_node, new_entries = self._check_result(run())
        return self._store_entries(view, new_entries, node).replace(inner=inner_node)


@dataclasses.dataclass
class TreeRule(_TreeStage):
    """Runs a rule whose `(init, update, get_params)` take whole pytrees in place of arrays.

    The author's state is a tuple of the slots and then the counters.
    """

    counters: SlotNames = ()
    needs_gradients: bool = True

    @property
    def entry_names(self) -> SlotNames:
        """The slots and then the counters, in the order that the rule's state has them."""
        return (*self.slots, *self.counters)

    def stage(self) -> Stage:
        """Returns this rule as a stage. Any leaves may share a buffer: the view can split them."""
        return Stage(
            self.init, self.update, self.params, same_tag_for_all(True), self.needs_gradients
        )

    def init(self, context: StageContext, params: Buffers) -> Node:
        """Returns a node with the state from the author's `init`."""
        view = TreeView(context, list(params), self.elementwise)
        param_tree = view.to_tree(params)
        init = view.call_maker(self.template)[0]
        entries = _entries_by_name(self.entry_names, init(param_tree), param_tree)
        node = as_strongly_typed(self._node_from_entries(view, entries))
        return node.replace(form=self.entry_names)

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

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update`."""
        if not self.needs_gradients and any(
            g is not context.gradients[key] for key, g in grads.items()
        ):
            raise TypeError(
                f"{node.maker_name} finds its own gradients, so no wrapper can change them"
            )
        view, (_, update, _), state = self._view_functions_and_state(context, node)
        grad_tree = view.to_tree(widen_tree(grads))
        i = i_of_rule(self.template, context)
        shards.refuse_mixing(node, context, view.keys, lambda: update(i, grad_tree, state))
        entries = _entries_by_name(self.entry_names, update(i, grad_tree, state), grad_tree)
        return self._store_entries(view, entries, node)

    def params(self, context: StageContext, node: Node) -> Buffers:
        """Returns the buffers of what the author's `get_params` gives."""
        view, (_, _, get_params), state = self._view_functions_and_state(context, node)
        return view.to_buffers(get_params(state), "the weights")


@dataclasses.dataclass
class SelfNamingRule:
    """Runs a whole-tree rule whose state is a dict of slots and a dict of counters.

    No leaves share a buffer, so a slot may hold any pytree for a leaf, or None.
    """

    template: Recipe

    def stage(self) -> Stage:
        """Returns this rule as a stage."""
        return Stage(self.init, self.update, self.params, same_tag_for_all(None))

    def _to_node(self, context: StageContext, state: Any) -> Node:
        """Returns a node that holds the author's state."""
        match state:
            case ({"params": _} as slots, dict(counters)):
                layout, names = context.layout, sorted(slots.keys() - {"params"})
                buffers = {
                    k: layout.join(layout.tree_def.flatten_up_to(x)) for k, x in slots.items()
                }
                return Node(None, buffers, counters, form=("params", *names, *sorted(counters)))
        raise TypeError(
            f"without slots=, the state of {self.template.maker.name} must be a dict of slots, "
            f'with "params" among them, and a dict of counters, got {describe(state)}'
        )

    def _functions_and_state(self, context: StageContext, node: Node) -> tuple[Any, Any]:
        """Returns the author's functions, and the node as the state that they take."""
        view = TreeView(context, list(node.slots["params"]), elementwise=False)
        slots = {name: view.to_tree(widen_tree(x)) for name, x in node.slots.items()}
        return view.call_maker(self.template), (slots, node.without_counts().counters)

    def init(self, context: StageContext, params: Buffers) -> Node:
        """Returns a node with the state from the author's `init`."""
        (init, _, _), (slots, _) = self._functions_and_state(
            context, Node(None, {"params": params})
        )
        return as_strongly_typed(self._to_node(context, init(slots["params"])))

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update`."""
        (_, update, _), state = self._functions_and_state(context, node)
        keys, i = node.slots["params"], i_of_rule(self.template, context)
        grad_tree = context.layout.tree(widen_tree({key: grads[key] for key in keys}))
        shards.refuse_mixing(node, context, keys, lambda: update(i, grad_tree, state))
        new = self._to_node(context, update(i, grad_tree, state)).entries
        new = match_dtypes(check_structure(new, node.entries), node.entries, context.call_count)
        return node.with_entries(new)

    def params(self, context: StageContext, node: Node) -> Buffers:
        """Returns the buffers of what the author's `get_params` gives."""
        (_, _, get_params), state = self._functions_and_state(context, node)
        return context.layout.join(context.layout.tree_def.flatten_up_to(get_params(state)))


def _is_unwrapped_entry(names: SlotNames, state: Any, like: Any) -> bool:
    """Returns whether a rule with one entry has the state `params`, and not `(params,)`.

    The parameters may be a tuple of one themselves, so the state is compared with `like`, which has
    their structure.
    """
    is_tuple_of_one = isinstance(state, tuple | list) and len(state) == 1
    is_like_params = jax.tree.structure(state) == jax.tree.structure(like)
    return len(names) == 1 and (is_like_params or not is_tuple_of_one)


def _entries_by_name(names: SlotNames, state: Any, like: Any) -> dict[str, Any]:
    """Returns a whole-tree rule's state as a dict. `like` has the parameters' structure."""
    return to_entries(names, (state,) if _is_unwrapped_entry(names, state, like) else state)
