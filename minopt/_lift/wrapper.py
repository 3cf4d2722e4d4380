"""Lifts functions on whole trees to a stage: wrappers, and rules that see every leaf."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import conform, strong, widen, widen_all
from .._base.checks import describe
from .._base.types import Buffers, State
from .._recipes.recipe import Recipe
from .._recipes.stage import Scope, Stage, all_tagged
from .._state.cells import Names, check_structure, to_cell, to_entries
from .._state.node import Node
from .inner import Inner
from .trees import Trees

Own = dict[str, Any]  # A wrapper's slots and counters.
WrapperPair = tuple[Callable[..., tuple[State, Own]], Callable[..., tuple[State, Own]]]


@dataclasses.dataclass
class _OnTrees:
    """What wrappers and whole-tree rules have in common: entries that are slots or counters."""

    template: Recipe
    slots: Names
    elementwise: bool
    evaluate: Names = ()

    def _show(self, trees: Trees, node: Node) -> dict[str, Any]:
        slots = {name: trees.show(widen_all(buffers)) for name, buffers in node.slots.items()}
        return slots | node.counters

    def _take(self, trees: Trees, entries: Any) -> Node:
        if not isinstance(entries, dict) or not entries.keys() >= set(self.slots):
            raise TypeError(
                f"{self.template.maker.name} must return a dict with its slots {self.slots}, "
                f"got {list(entries) if isinstance(entries, dict) else describe(entries)}"
            )
        slots = {name: trees.take(entries[name], f"the slot {name}") for name in self.slots}
        counters = {name: x for name, x in entries.items() if name not in slots}
        for name, x in counters.items():
            if type(x) is dict and x and x.keys() == set(trees.keys):
                raise TypeError(f"{name!r} is a tree like the parameters: name it in slots")
        return Node(None, slots, counters, evaluate=self.evaluate)

    def _store(self, trees: Trees, entries: Any, node: Node) -> dict[str, Any]:
        new = check_structure(self._take(trees, entries).entries, node.entries)
        return conform(new, node.entries, trees.scope.step)


@dataclasses.dataclass
class Wrapper(_OnTrees):
    """A wrapper with its arguments."""

    def stage(self) -> Stage:
        inner = self.template.inner[""].built
        return inner._replace(
            init=self.init, update=self.update, params=lambda s, node: inner.params(s, node.inner)
        )

    def _functions(self, trees: Trees) -> Any:
        first = next(iter(self.template.arguments))
        inner = Inner(self.template, trees)
        return trees.call_maker(self.template, **{first: inner})

    def _pair(self, result: Any) -> tuple[Node, Any]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Node)):
            raise TypeError(
                f"the functions of {self.template.maker.name} must return the inner state and "
                f"a dict, got {describe(result)}"
            )
        return result

    def init(self, scope: Scope, params: Buffers) -> Node:
        trees = Trees(scope, list(params), self.elementwise)
        inner, own = self._pair(self._functions(trees)[0](trees.show(params)))
        node = strong(self._take(trees, own))
        if (clock := self.template.maker.roles.clock) and clock not in node.counters:
            raise ValueError(f"the clock {clock!r} is none of the counters {list(node.counters)}")
        return node.replace(inner=inner)

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        if clock := self.template.maker.roles.clock:
            scope = scope._replace(step=node.counters[clock])
        wide, kept = widen_all(grads), node.buffer_keys
        # With no gradient, a frozen leaf has zeros, unless the wrapper can do without it.
        for key in (key for key, g in grads.items() if g is None):
            if key in kept or not self.template.maker.roles.sparse:
                wide[key] = jnp.zeros_like(widen(scope.fixed[key]))
            else:
                del wide[key]
        absent = tuple(key for key in grads if key not in wide)
        keys = [key for key in grads if key in wide]
        trees = Trees(scope, keys, self.elementwise, (grads, wide), absent)
        update = self._functions(trees)[1]
        inner, own = self._pair(
            update(scope.age, trees.show(wide), node.inner, self._show(trees, node))
        )
        return node.with_entries(self._store(trees, own, node)).replace(inner=inner)


@dataclasses.dataclass
class TreeRule(_OnTrees):
    """A rule on whole trees, with its arguments."""

    counters: Names = ()
    needs_gradients: bool = True

    def stage(self) -> Stage:
        return Stage(self.init, self.update, self.params, all_tagged(True), self.needs_gradients)

    def init(self, scope: Scope, params: Buffers) -> Node:
        trees, names = Trees(scope, list(params), self.elementwise), (*self.slots, *self.counters)
        shown = trees.show(params)
        cell = trees.call_maker(self.template)[0](shown)
        return strong(self._take(trees, _entries(names, cell, shown))).replace(form=names)

    def _open(self, scope: Scope, node: Node) -> tuple[Trees, Any, Any]:
        if node.names != (*self.slots, *self.counters):
            raise TypeError(f"{node.kind} was given a state made by another rule of its name")
        trees = Trees(scope, list(node.slots["params"]), self.elementwise)
        functions = trees.call_maker(self.template)
        entries = self._show(trees, node)
        made = jax.eval_shape(functions[0], entries["params"])
        like = None if _is_alone(node.form, made, entries["params"]) else made
        return trees, functions, to_cell(node.names, entries, like)

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        if not self.needs_gradients and any(g is not scope.gradients[k] for k, g in grads.items()):
            raise TypeError(f"{node.kind} finds its own gradients, so no wrapper can change them")
        trees, (_, update, _), cell = self._open(scope, node)
        shown = trees.show(widen_all(grads))
        entries = _entries(node.form, update(scope.age, shown, cell), shown)
        return node.with_entries(self._store(trees, entries, node))

    def params(self, scope: Scope, node: Node) -> Buffers:
        trees, (_, _, get_params), cell = self._open(scope, node)
        return trees.take(get_params(cell), "the weights")


def _is_alone(names: Names, cell: Any, like: Any) -> bool:
    """Whether the cell is a rule's only entry, not a tuple of it. The tree may be a tuple too."""
    could_hold = isinstance(cell, tuple | list) and len(cell) == 1
    is_tree = jax.tree.structure(cell) == jax.tree.structure(like)
    return len(names) == 1 and (is_tree or not could_hold)


def _entries(names: Names, cell: Any, like: Any) -> dict[str, Any]:
    return to_entries(names, (cell,) if _is_alone(names, cell, like) else cell)
