"""What a wrapper can do with the optimizer inside it."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import cast, compute_dtype, is_inexact, is_narrow, widen, widen_tree
from .._base.checks import describe
from .._base.coding import decode_tree
from .._base.norms import l2_norm
from .._base.types import Array, Buffers, State, Step
from .._recipes.recipe import Recipe
from .._recipes.template import given_names
from .._state.node import (
    Node,
    map_nodes,
    named_entries,
    optimizer_name,
    read_params,
    require_params,
)
from .._state.points import map_points, move_params
from .rows import norms_of_other_rows
from .trees import TreeView


class Inner:
    """The optimizer inside a wrapper. Its state is an opaque pytree.

    Trees here are like the wrapper's gradients, with floats of 32 bits at least.
    """

    def __init__(self, outer: Recipe, view: TreeView) -> None:
        self._name, self._template = outer.maker.name, outer.inner[""]
        self._stage, self._view, self._context = self._template.built, view, view.context
        self._last_update: tuple[Node, Node] | None = None  # The state before it, and after.
        self._read_states: list[Node] = []  # Those whose weights the wrapper has read.

    @property
    def given(self) -> dict[str, Any]:
        """This update's keywords that anything inside uses. In `init` they are NaN."""
        nan = float("nan")
        return {name: self._context.given.get(name, nan) for name in given_names(self._template)}

    def _floats(self, tree: Any, what: str) -> Buffers:
        buffers, layout = self._view.to_buffers(tree, what), self._context.layout
        return {k: cast(x, compute_dtype(layout.leaf(k).dtype)) for k, x in buffers.items()}

    def init(self, params: Any) -> State:
        """A fresh state."""
        context = self._context._replace(gradients=None)
        return self._stage.init(context, self._floats(params, "the weights"))

    def update(self, i: Step, grads: Any, state: State, /, **given: Any) -> State:
        """The state after one update, with `given` in place of those of this update's keywords.

        `i` is the count that bias correction reads.
        """
        _check_state(state)
        if unknown := given.keys() - self.given.keys():
            raise TypeError(f"inner.update got {unknown.pop()!r}; it takes {list(self.given)}")
        buffers, (passed, wide) = self._floats(grads, "the gradients"), self._view.passed
        buffers = {
            key: passed[key] if g is wide.get(key) else self._zero_outside_rows(key, g)
            for key, g in buffers.items()
        }
        buffers |= dict.fromkeys(self._view.absent)
        context = self._context._replace(age=i, given={**self._context.given, **given})
        self._last_update = state, self._stage.update(context, buffers, state)
        return self._last_update[1]

    def _zero_outside_rows(self, key: str, gradient: Array) -> Array:
        """Returns a gradient that the wrapper computed, with 0 in the rows that were not named.

        The wrapper has seen padding and unnamed rows too, and may have added a weight decay or a
        momentum to them. That must not enter a norm or a skip test further inside.
        """
        if (selection := self._context.rows.get(key)) is None:
            return gradient
        return jnp.where(jnp.broadcast_to(selection.is_named, gradient.shape), gradient, 0)

    def _warn_if_step_is_rounding_noise(self, state: Node) -> None:
        """Warns if the wrapper has read 16-bit weights both before and after an update."""
        self._read_states.append(state)
        if self._last_update is None or not all(x in self._read_states for x in self._last_update):
            return
        if any(is_narrow(x.dtype) for x in read_params(state).values()):
            self._last_update = None
            warnings.warn(
                f"{self._name} reads the weights before and after an update, but inside it they "
                "are rounded to 16 bits, so their difference is mostly noise: put compact outside "
                f"{self._name}",
                stacklevel=3,
            )

    def params(self, state: State, frozen: bool = True) -> Any:
        """The weights, or with `frozen=False` only those that move."""
        _check_state(state)
        self._warn_if_step_is_rounding_noise(state)
        moving = self._stage.params(self._context, state)
        weights = self._context.fixed_weights | moving
        keys = self._view.keys if frozen else moving
        return self._view.to_tree({key: widen(weights[key]) for key in keys})

    def slot(self, state: State, name: str) -> Any:
        """The slot that `get_slot` would give. A frozen leaf has zeros, or its own weights."""
        _check_state(state)
        entries = list(named_entries(state, "slots"))
        if not (found := [(part, own) for public, part, own in entries if public == name]):
            names = tuple(dict.fromkeys(public for public, _, _ in entries))
            raise ValueError(
                f"{self._name} reads the slot {name!r}; {optimizer_name(state)} has {names}"
            )
        is_point = name == "params" or found[0][0].role(found[0][1]) == "point"
        frozen = {k: x for k, x in self._context.fixed_weights.items() if k in self._view.keys}
        buffers = frozen if is_point else jax.tree.map(jnp.zeros_like, frozen)
        for part, own in found:
            buffers |= decode_tree(part.slots[own])
        if self._view.elementwise:
            buffers = dict.fromkeys(self._view.keys) | buffers
        return self._view.to_tree(widen_tree(buffers))

    def set_params(self, state: State, params: Any) -> State:
        """The state with these weights. Frozen ones stay as they are, and so do slow copies."""
        _check_state(state)
        require_params(state)
        return move_params(state, self._view.to_buffers(params, "the weights"), self._context.step)

    def shift(self, state: State, change: Any) -> State:
        """`set_params` to the weights plus `change`."""
        _check_state(state)
        require_params(state)
        weights, change = read_params(state), self._view.to_buffers(change, "the change")
        new = {key: widen(x) + change[key] for key, x in weights.items() if key in change}
        return move_params(state, new, self._context.step)

    def map_points(self, state: State, function: Callable[[Any], Any]) -> State:
        """Applies `function` to the weights and to every point among them, such as a slow copy.

        Offsets from the weights are computed anew. Frozen leaves stay as they are.
        """
        _check_state(state)
        require_params(state)
        if read_params(state) and not self._stage.needs_gradients:
            raise TypeError(
                f"{self._name} cannot move the weights of {optimizer_name(state)}, whose own search would "
                "not know of it: use a rule that takes gradients, or change the loss's variables"
            )

        def on_buffers(moving: Buffers) -> Buffers:
            weights = self._context.fixed_weights | moving
            tree = self._view.to_tree({key: widen(weights[key]) for key in self._view.keys})
            new = self._floats(function(tree), f"what {self._name} makes of the weights")
            return {key: new.get(key, x) for key, x in moving.items()}

        return map_points(state, on_buffers, self._context.step)

    def reset(self, state: State) -> State:
        """A fresh state with the same weights, and with all that is declared lasting."""
        return map_nodes(_keep_lasting, self.init(self.params(state)), state)

    def get_params(self, state: State) -> Any:
        """The weights in the user's tree and dtypes, with None for those of other groups."""
        integers = {
            key: x for key, x in self._context.fixed_weights.items() if not is_inexact(x.dtype)
        }
        return self._context.layout.tree(
            self._context.layout.narrow(integers | self._weights(state))
        )

    def norm(self, state: State) -> Array:
        """The norm of all the weights, also of those that a sparse wrapper is not shown."""
        weights = widen_tree(self._weights(state))
        for key, selection in self._context.rows.items():
            if key in weights and selection.ids is not None:
                named_rows = jnp.where(selection.is_named, weights[key], 0)
                weights[key] = norms_of_other_rows(selection), named_rows
        return l2_norm(weights)

    def _weights(self, state: State) -> Buffers:
        weights = self._context.fixed_weights | self._stage.params(self._context, state)
        return {key: weights[key] for key in (*self._view.keys, *self._view.absent)}

    def split(self, tree: Any) -> Any:
        """A tree like the gradients, as the user's tree: one array for each leaf."""
        return self._context.layout.tree(self._view.to_buffers(tree, "the tree to split"))

    def join(self, tree: Any) -> Any:
        """The inverse of `split`."""
        layout = self._context.layout
        return self._view.to_tree(layout.join(layout.tree_def.flatten_up_to(tree)))


def _check_state(state: Any) -> None:
    if not isinstance(state, Node):
        raise TypeError(f"inner got {describe(state)} for its state: check the arguments' order")


def _keep_lasting(fresh: Node, old: Node) -> Node:
    return fresh.with_entries({name: old.entries[name] for name in fresh.lasting})
