"""Lifts functions on whole trees to a stage: wrappers, and rules that see every leaf."""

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
from .._state.array_states import SlotNames, check_structure, to_array_state, to_entries
from .._state.node import Node
from .inner import Inner
from .trees import TreeView

Own = dict[str, Any]  # A wrapper's slots and counters.
WrapperPair = tuple[Callable[..., tuple[State, Own]], Callable[..., tuple[State, Own]]]


@dataclasses.dataclass
class _OnTrees:
    """What wrappers and whole-tree rules have in common: entries that are slots or counters."""

    template: Recipe
    slots: SlotNames
    elementwise: bool
    evaluate: SlotNames = ()

    def _show(self, view: TreeView, node: Node) -> dict[str, Any]:
        slots = {name: view.to_tree(widen_tree(buffers)) for name, buffers in node.slots.items()}
        return slots | node.counters

    def _take(self, view: TreeView, entries: Any) -> Node:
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

    def _store(self, view: TreeView, entries: Any, node: Node) -> dict[str, Any]:
        new = check_structure(self._take(view, entries).entries, node.entries)
        return match_dtypes(new, node.entries, view.context.step)


@dataclasses.dataclass
class Wrapper(_OnTrees):
    """A wrapper with its arguments."""

    def stage(self) -> Stage:
        inner = self.template.inner[""].built
        return inner._replace(
            init=self.init, update=self.update, params=lambda s, node: inner.params(s, node.inner)
        )

    def _functions(self, view: TreeView) -> Any:
        first = next(iter(self.template.arguments))
        inner = Inner(self.template, view)
        return view.call_maker(self.template, **{first: inner})

    def _pair(self, result: Any) -> tuple[Node, Any]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Node)):
            raise TypeError(
                f"the functions of {self.template.maker.name} must return the inner state and "
                f"a dict, got {describe(result)}"
            )
        return result

    def init(self, context: StageContext, params: Buffers) -> Node:
        view = TreeView(context, list(params), self.elementwise)
        inner, own = self._pair(self._functions(view)[0](view.to_tree(params)))
        node = as_strongly_typed(self._take(view, own))
        if (clock := self.template.maker.roles.clock) and clock not in node.counters:
            raise ValueError(f"the clock {clock!r} is none of the counters {list(node.counters)}")
        return node.replace(inner=inner)

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        if clock := self.template.maker.roles.clock:
            context = context._replace(step=node.counters[clock])
        wide, kept = widen_tree(grads), node.buffer_keys
        # With no gradient, a frozen leaf has zeros, unless the wrapper can do without it.
        for key in (key for key, g in grads.items() if g is None):
            if key in kept or not self.template.maker.roles.sparse:
                wide[key] = jnp.zeros_like(widen(context.fixed_weights[key]))
            else:
                del wide[key]
        absent = tuple(key for key in grads if key not in wide)
        keys = [key for key in grads if key in wide]
        view = TreeView(context, keys, self.elementwise, (grads, wide), absent)
        update = self._functions(view)[1]
        inner, own = self._pair(
            update(context.age, view.to_tree(wide), node.inner, self._show(view, node))
        )
        return node.with_entries(self._store(view, own, node)).replace(inner=inner)


@dataclasses.dataclass
class TreeRule(_OnTrees):
    """A rule on whole trees, with its arguments."""

    counters: SlotNames = ()
    needs_gradients: bool = True

    @property
    def entry_names(self) -> SlotNames:
        """The slots and then the counters, in the order that the rule's state has them."""
        return (*self.slots, *self.counters)

    def stage(self) -> Stage:
        return Stage(
            self.init, self.update, self.params, same_tag_for_all(True), self.needs_gradients
        )

    def init(self, context: StageContext, params: Buffers) -> Node:
        view, names = (
            TreeView(context, list(params), self.elementwise),
            (*self.slots, *self.counters),
        )
        shown = view.to_tree(params)
        array_state = view.call_maker(self.template)[0](shown)
        return as_strongly_typed(self._take(view, _entries(names, array_state, shown))).replace(
            form=names
        )

    def _open(self, context: StageContext, node: Node) -> tuple[TreeView, Any, Any]:
        if node.slot_order != self.entry_names:
            raise TypeError(f"{node.maker_name} was given a state made by another rule of its name")
        view = TreeView(context, list(node.slots["params"]), self.elementwise)
        functions = view.call_maker(self.template)
        entries = self._show(view, node)
        made = jax.eval_shape(functions[0], entries["params"])
        like = None if _is_alone(self.entry_names, made, entries["params"]) else made
        return view, functions, to_array_state(self.entry_names, entries, like)

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        if not self.needs_gradients and any(
            g is not context.gradients[k] for k, g in grads.items()
        ):
            raise TypeError(
                f"{node.maker_name} finds its own gradients, so no wrapper can change them"
            )
        view, (_, update, _), array_state = self._open(context, node)
        shown = view.to_tree(widen_tree(grads))
        entries = _entries(self.entry_names, update(context.age, shown, array_state), shown)
        return node.with_entries(self._store(view, entries, node))

    def params(self, context: StageContext, node: Node) -> Buffers:
        view, (_, _, get_params), array_state = self._open(context, node)
        return view.to_buffers(get_params(array_state), "the weights")


def _is_alone(names: SlotNames, array_state: Any, like: Any) -> bool:
    """Whether the cell is a rule's only entry, not a tuple of it. The tree may be a tuple too."""
    could_hold = isinstance(array_state, tuple | list) and len(array_state) == 1
    is_tree = jax.tree.structure(array_state) == jax.tree.structure(like)
    return len(names) == 1 and (is_tree or not could_hold)


def _entries(names: SlotNames, array_state: Any, like: Any) -> dict[str, Any]:
    return to_entries(names, (array_state,) if _is_alone(names, array_state, like) else array_state)
