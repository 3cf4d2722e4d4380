"""Lifts functions on whole trees to a stage: wrappers, and rules that see every leaf."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import cast, conform, ends_in, strong, wide_dtype, widen, widen_all
from .._base.checks import describe
from .._base.types import Buffers, Step
from .._recipes.arguments import Arguments
from .._recipes.hyperparams import Hyperparam, LeafOption, Scoped
from .._recipes.recipe import Recipe
from .._recipes.stage import Scope, Stage, all_tagged
from .._state.cells import Names, check_structure, to_cell, to_entries
from .._state.node import Node, map_nodes, require_params, write_params

Own = dict[str, Any]  # A wrapper's slots and counters.
WrapperPair = tuple[Callable[..., tuple[Node, Own]], Callable[..., tuple[Node, Own]]]


@dataclasses.dataclass
class Trees:
    """Converts between buffers and the trees that a maker's functions see.

    Elementwise functions see the dict of buffers itself. All others see the user's tree,
    with None for the leaves that are not theirs, so no reduction meets a shared buffer.
    """

    scope: Scope
    keys: list[str]
    elementwise: bool
    # The gradients as they came, and as the functions see them.
    passed: tuple[Buffers, Buffers] = ({}, {})

    def show(self, buffers: Buffers) -> Any:
        return buffers if self.elementwise else self.scope.layout.tree(buffers)

    def take(self, tree: Any, what: str) -> Buffers:
        layout = self.scope.layout
        if self.elementwise:
            if not isinstance(tree, dict) or not tree.keys() <= set(self.keys):
                raise TypeError(f"{what} must be a tree like the gradients, got {describe(tree)}")
            for key, value in tree.items():
                shapes = layout.shapes(key)
                flat = (sum(layout.sizes(key)),)
                _check_ending(f"{what} of {key}", value, shapes[0] if len(shapes) == 1 else flat)
            return tree
        try:
            values = layout.tree_def.flatten_up_to(tree)
        except ValueError as error:
            raise TypeError(f"{what} must be a tree like the gradients: {error}") from None
        for path, leaf, value in zip(layout.paths, layout.leaves, values, strict=True):
            _check_ending(f"{what} of {path}", value, leaf.shape)
        return layout.join(values)

    def arguments(self, template: Recipe) -> dict[str, Any]:
        """The maker's arguments. One that may differ between leaves is always a tree."""
        arguments, layout = Arguments(template, self.scope), self.scope.layout
        merged = arguments.merged({})
        if self.elementwise:
            own: dict[Any, Any] = {key: arguments.of_buffer(key) for key in self.keys}
        else:
            own = {n: arguments.of_leaf(n) for key in self.keys for n in layout.members[key]}
        own = {place: arguments.merged(x) if x else merged for place, x in own.items()}
        for name, kind in template.maker.kinds.items():
            varies = isinstance(kind, Hyperparam) and kind.varies_by != "nothing"
            if isinstance(kind, Scoped):
                merged = merged | {name: (merged[name], self.scope)}
            elif (varies or isinstance(kind, LeafOption)) and template.arguments[name] is not None:
                tree = {place: values[name] for place, values in own.items()}
                if not self.elementwise:
                    tree = layout.tree_def.unflatten(map(tree.get, range(len(layout.leaves))))
                merged = merged | {name: tree}
        return merged


def _check_ending(what: str, value: Any, shape: tuple[int, ...]) -> None:
    for x in jax.tree.leaves(value):
        if not ends_in(x, shape):
            raise TypeError(
                f"{what} has shape {jnp.shape(x)}, which does not end in the parameter's "
                f"{shape}. Keep anything else in a counter"
            )


class Inner:
    """The optimizer inside a wrapper. Its state is an opaque pytree."""

    def __init__(self, stage: Stage, trees: Trees) -> None:
        self._stage, self._trees, self._scope = stage, trees, trees.scope

    def _floats(self, tree: Any, what: str) -> Buffers:
        buffers, layout = self._trees.take(tree, what), self._scope.layout
        return {k: cast(x, wide_dtype(layout.leaf(k).dtype)) for k, x in buffers.items()}

    def init(self, params: Any) -> Node:
        """A fresh state."""
        return self._stage.init(self._scope, self._floats(params, "the weights"))

    def update(self, i: Step, grads: Any, state: Node) -> Node:
        """The state after one update. `i` is the count that bias correction reads."""
        _check_state(state)
        buffers, (given, wide) = self._floats(grads, "the gradients"), self._trees.passed
        buffers = {key: given[key] if g is wide.get(key) else g for key, g in buffers.items()}
        return self._stage.update(self._scope._replace(age=i), buffers, state)

    def params(self, state: Node, frozen: bool = True) -> Any:
        """The weights in float32 at least, like the gradients, or without the frozen ones."""
        moving = self._stage.params(self._scope, state)
        weights = self._scope.fixed | moving
        keys = self._trees.keys if frozen else moving
        return self._trees.show({key: widen(weights[key]) for key in keys})

    def set_params(self, state: Node, params: Any) -> Node:
        """The state with these weights. Frozen ones stay as they are."""
        _check_state(state)
        require_params(state)
        new = write_params(state, self._trees.take(params, "the weights"))
        return conform(new, state, self._scope.step)

    def reset(self, state: Node) -> Node:
        """A fresh state with the same weights, and with all that is declared lasting."""
        return map_nodes(_keep_lasting, self.init(self.params(state)), state)


def _check_state(state: Any) -> None:
    if not isinstance(state, Node):
        raise TypeError(f"inner got {describe(state)} for its state: check the arguments' order")


def _keep_lasting(fresh: Node, old: Node) -> Node:
    return fresh.put(None, **{name: old.entries[name] for name in old.lasting})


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

    lasting: Names = ()

    def stage(self) -> Stage:
        inner = self.template.inner[""].built
        return Stage(
            self.init, self.update, lambda s, node: inner.params(s, node.inner), inner.tags
        )

    def _functions(self, trees: Trees) -> Any:
        first = next(iter(self.template.arguments))
        inner = Inner(self.template.inner[""].built, trees)
        return self.template.call(**trees.arguments(self.template), **{first: inner})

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
        if (clock := self.template.maker.clock) and clock not in node.counters:
            raise ValueError(f"the clock {clock!r} is none of the counters {list(node.counters)}")
        if not self.template.maker.is_built_in and (unknown := set(self.lasting) - own.keys()):
            raise ValueError(f"lasting has {unknown.pop()!r}, which is none of {list(own)}")
        return node.replace(inner=inner, lasting=tuple(n for n in self.lasting if n in own))

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        if clock := self.template.maker.clock:
            scope = scope._replace(step=node.counters[clock])
        wide = widen_all(grads)
        trees = Trees(scope, list(grads), self.elementwise, passed=(grads, wide))
        update = self._functions(trees)[1]
        inner, own = self._pair(
            update(scope.age, trees.show(wide), node.inner, self._show(trees, node))
        )
        return node.put(inner, **self._store(trees, own, node))


@dataclasses.dataclass
class TreeRule(_OnTrees):
    """A rule on whole trees, with its arguments."""

    counters: Names = ()
    needs_gradients: bool = True

    def stage(self) -> Stage:
        return Stage(self.init, self.update, self.params, all_tagged(True), self.needs_gradients)

    def init(self, scope: Scope, params: Buffers) -> Node:
        trees, names = Trees(scope, list(params), self.elementwise), (*self.slots, *self.counters)
        cell = self.template.call(**trees.arguments(self.template))[0](trees.show(params))
        entries = to_entries(names, cell if len(names) > 1 else (cell,))
        return strong(self._take(trees, entries)).replace(form=names)

    def _open(self, scope: Scope, node: Node) -> tuple[Trees, Any, Any]:
        if node.names != (*self.slots, *self.counters):
            raise TypeError(f"{node.kind} was given a state made by another rule of its name")
        trees = Trees(scope, list(node.slots["params"]), self.elementwise)
        functions = self.template.call(**trees.arguments(self.template))
        entries = self._show(trees, node)
        made = jax.eval_shape(functions[0], entries["params"]) if len(entries) > 1 else None
        return trees, functions, to_cell(node.names, entries, made)

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        if not self.needs_gradients and any(g is not scope.gradients[k] for k, g in grads.items()):
            raise TypeError(f"{node.kind} finds its own gradients, so no wrapper can change them")
        trees, (_, update, _), cell = self._open(scope, node)
        cell = update(scope.age, trees.show(widen_all(grads)), cell)
        entries = to_entries(node.form, cell if len(node.form) > 1 else (cell,))
        return node.put(None, **self._store(trees, entries, node))

    def params(self, scope: Scope, node: Node) -> Buffers:
        trees, (_, _, get_params), cell = self._open(scope, node)
        return trees.take(get_params(cell), "the weights")
