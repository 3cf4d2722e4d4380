"""Defines `Inner`, through which a wrapper uses the optimizer inside it.

Its methods convert the wrapper's pytrees to buffers, and call the inner stage. The state that a
wrapper passes around is that stage's `Node`.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp

from .._arguments.recipe import Recipe
from .._arguments.template import given_names
from .._numerics.arrays import add, cast, compute_dtype, is_inexact, is_narrow, widen, widen_tree
from .._numerics.checks import describe
from .._numerics.coding import decode_tree
from .._numerics.norms import l2_norm, l2_norms
from .._numerics.types import Array, Buffers, State, Step
from .._numerics.when import when
from .._state import node as nodes
from .._state.node import Node
from .._state.points import map_points, move_params
from . import meshes
from .optax_states import refuse_reset_of_optax
from .rows import norms_of_other_rows
from .stage import latest_call
from .tree_view import TreeView


class Inner:
    """The optimizer inside a wrapper. Its state is an opaque pytree.

    Unless a method says otherwise, the trees that it takes and returns have the structure of the
    gradients that the wrapper gets, and their floats have 32 bits at least.
    """

    def __init__(self, outer: Recipe, view: TreeView, is_idle: bool = False) -> None:
        self._name, self._template = outer.maker.name, outer.inner[""]
        self._stage, self._view = self._template.built, view
        self._context = meshes.inside(outer, view.context)
        self._is_idle = is_idle  # Then an update does nothing.
        # A state made in a branch must not outlive its trace, so each has a stand-in here.
        self._stand_ins: WeakKeyDictionary[Node, object] = WeakKeyDictionary()
        self._last_update: set[object] = set()  # The states before and after it.
        self._read_states: set[object] = set()  # The states whose weights the wrapper has read.

    @property
    def given(self) -> dict[str, Any]:
        """The values of the `given` hyperparameters of the inner optimizer. In `init`, all NaN."""
        return {
            name: self._context.given.get(name, jnp.nan) for name in given_names(self._template)
        }

    @property
    def given_rates(self) -> list[str]:
        """The names of those `given` values that are a factor of a step size."""
        return given_names(self._template, only_rates=True)

    @property
    def call_count(self) -> Step:
        """The number of the wrapper's calls so far if it has a point or a seed, and else `i`."""
        return self._context.call_count

    def makers_with(self, role: str) -> list[str]:
        """Returns the names of the rules and wrappers inside that declare a role, or a "clock"."""
        makers = [part.maker for part in self._template.walk()]
        if role == "clock":
            return [maker.name for maker in makers if maker.roles.clock]
        return [maker.name for maker in makers if role in maker.roles.by_name.values()]

    def _to_float_buffers(self, tree: Any, what: str) -> Buffers:
        """Returns a wrapper's pytree as buffers, in the dtypes that rules compute in."""
        buffers, layout = self._view.to_buffers(tree, what), self._context.layout
        return {k: cast(x, compute_dtype(layout.first_leaf(k).dtype)) for k, x in buffers.items()}

    def init(self, params: Any) -> State:
        """Returns a fresh state of the inner optimizer for these weights."""
        context = self._context._replace(gradients=None)
        return self._stage.init(context, self._to_float_buffers(params, "the weights"))

    def update(self, i: Step, grads: Any, state: State, /, **given: Any) -> State:
        """Returns the state after one update of the inner optimizer.

        Pass on the `i` that the wrapper got. Schedules read the step in any case, and a rule takes
        `i` for its count only if it does not know its own. A keyword replaces the value that
        `opt_update` got for the `given` hyperparameter of that name.
        """
        _check_is_state(state)
        if unknown := given.keys() - self.given.keys():
            raise TypeError(f"inner.update got {unknown.pop()!r}; it takes {list(self.given)}")
        buffers = self._to_float_buffers(grads, "the gradients")
        # A gradient that the wrapper left alone is passed on as it came, which may be in half
        # precision or None.
        original, widened = self._view.original_grads, self._view.widened_grads
        buffers = {
            key: original[key] if g is widened.get(key) else self._zero_outside_rows(key, g)
            for key, g in buffers.items()
        }
        # Whatever the wrapper made of a frozen leaf's gradient, it counts nowhere further inside.
        frozen = buffers.keys() & self._context.fixed_weights.keys()
        buffers |= dict.fromkeys((*self._view.hidden_keys, *frozen))
        context = self._context._replace(given={**self._context.given, **given})
        # A rule counts its own updates, so `i` goes no further. Another number in its place serves
        # only an old state, which lacks that count: see `_triple/unusual_states.py`.
        if i is not context.step:
            context = context._replace(update_count=i)
        # This is the inner stage's `update`, unless a `compact` outside wants to round its result.
        update = context.update_inner or type(self._stage).update
        new = state if self._is_idle else update(self._stage, context, buffers, state)
        self._last_update = {self._stand_ins.setdefault(x, object()) for x in (state, new)}
        return new

    def _update_if(
        self, condition: Any, i: Step, grads: Buffers, state: State, given: Any, *, clear: bool
    ) -> tuple[State, Buffers]:
        """Returns the state after an update if `condition` holds, for `guarded` and `accumulate`.

        With `clear`, `grads` is an accumulator, and the second result is what it holds afterwards.

        A branch overwrites its arrays. If the caller still needs the old weights, as optax's
        protocol does, XLA would copy them all first. So then the branch only reads them, and leaves
        the new weights where their gradient was, from where a select takes them. Without
        `to_optax` no weights are spared, and this is `when(condition, update, state)`.
        """
        spared = self._weights_to_spare(grads, state)
        blanks = dict.fromkeys(spared)

        def update(carry: tuple[Node, Buffers]) -> tuple[Node, Buffers]:
            old, carried = carry
            new = self.update(i, grads | carried, nodes.write_params(old, spared), **given)
            weights = nodes.read_params(new)
            return nodes.write_params(new, blanks), carried | {key: weights[key] for key in spared}

        def clear_the_rest(carry: tuple[Node, Buffers]) -> tuple[Node, Buffers]:
            new, carried = carry
            return new, {k: x if k in spared else jnp.zeros_like(x) for k, x in carried.items()}

        carry = nodes.write_params(state, blanks), grads if clear else {k: grads[k] for k in spared}
        then = clear_the_rest if clear and grads.keys() - spared.keys() else None
        state, carried = when(condition, update, carry, then, likely=not clear)
        weights = {key: jnp.where(condition, carried[key], x) for key, x in spared.items()}
        cleared = {key: jnp.where(condition, 0, carried[key]) for key in spared if clear}
        return nodes.write_params(state, weights), carried | cleared

    def _weights_to_spare(self, grads: Buffers, state: Node) -> Buffers:
        """Returns the weights that the caller goes on using, and that fit into their gradients."""
        context = self._context
        if not (context.keeps_old_weights and self._stage.needs_gradients):
            return {}
        return {
            key: x
            for key, x in nodes.read_params(state).items()
            if key not in context.rows
            and x.dtype == context.layout.first_leaf(key).dtype  # A master copy is the state's own.
            and jax.typeof(x) == jax.typeof(grads[key])
        }

    def _zero_outside_rows(self, key: str, gradient: Array) -> Array:
        """Returns a gradient that the wrapper computed, with 0 in the rows that were not named.

        The wrapper has seen padding and unnamed rows too, and may have added a weight decay or a
        momentum to them. That must not enter a norm or a skip test further inside.
        """
        if (selection := self._context.rows.get(key)) is None:
            return gradient
        return jnp.where(jnp.broadcast_to(selection.is_named, gradient.shape), gradient, 0)

    def _refuse_step_of_rounding_noise(self, state: Node) -> None:
        """Notes that the wrapper reads the weights of `state`, and raises if that is unsound.

        It is if they are stored in 16 bits, and the wrapper has now read them both before and after
        an update, presumably to take their difference.
        """
        self._read_states.add(self._stand_ins.setdefault(state, object()))
        if not self._last_update or not self._last_update <= self._read_states:
            return
        if any(is_narrow(x.dtype) for x in nodes.read_params(state).values()):
            raise TypeError(
                f"{self._name} reads the weights before and after an update, but inside it they "
                "are rounded to 16 bits, so their difference is mostly noise: put compact outside "
                f"{self._name}"
            )

    def params(self, state: State, frozen: bool = True) -> Any:
        """Returns the weights. With `frozen=False`, it leaves out those that are frozen."""
        _check_is_state(state)
        self._refuse_step_of_rounding_noise(state)
        trained = self._stage.params(self._context, state)
        weights = self._context.fixed_weights | trained
        keys = self._view.keys if frozen else trained
        return self._view.to_tree({key: widen(weights[key]) for key in keys})

    def slot(self, state: State, name: str) -> Any:
        """Returns the slot of this name, as `get_slot` names them.

        A frozen leaf has no slots. It gets its weights if the slot is `"params"` or has the role
        `"point"`, and zeros otherwise.
        """
        _check_is_state(state)
        entries = list(nodes.named_entries(state, "slots"))
        # Each group of a partition may have the slot, for its own leaves.
        matches = [(node, local_name) for public, node, local_name in entries if public == name]
        if not matches:
            names = tuple(dict.fromkeys(public for public, _, _ in entries))
            raise ValueError(
                f"{self._name} reads the slot {name!r}; {nodes.optimizer_name(state)} has {names}"
            )
        first_node, first_name = matches[0]
        is_point = name == "params" or first_node.role(first_name) == "point"
        frozen = {k: x for k, x in self._context.fixed_weights.items() if k in self._view.keys}
        buffers = frozen if is_point else jax.tree.map(jnp.zeros_like, frozen)
        for node, local_name in matches:
            buffers |= decode_tree(node.slots[local_name])
        if self._view.elementwise:
            buffers = dict.fromkeys(self._view.keys) | buffers
        return self._view.to_tree(widen_tree(buffers))

    def set_params(self, state: State, params: Any) -> State:
        """Returns the state with these weights.

        Frozen weights stay as they are, and so do other points, such as `lookahead`'s slow copy.
        """
        _check_is_state(state)
        nodes.require_findable_weights(state)
        return move_params(state, self._view.to_buffers(params, "the weights"), latest_call(state))

    def shift(self, state: State, change: Any) -> State:
        """Returns the state with `change` added to its weights, as `set_params` would set them.

        The sum is rounded without bias, so a tiny change is not lost.
        """
        _check_is_state(state)
        nodes.require_findable_weights(state)
        weights, change = nodes.read_params(state), self._view.to_buffers(change, "the change")
        new = {key: add(widen(x), change[key]) for key, x in weights.items() if key in change}
        return move_params(state, new, latest_call(state))

    def map_points(self, state: State, function: Callable[[Any], Any]) -> State:
        """Returns the state with `function` applied to the weights and to every other point.

        A point is a slot that holds a version of the weights, such as `lookahead`'s slow copy. A
        slot that holds a point as an offset from the weights is computed anew. Frozen leaves stay
        as they are.
        """
        _check_is_state(state)
        nodes.require_findable_weights(state)
        if nodes.read_params(state) and not self._stage.needs_gradients:
            raise TypeError(
                f"{self._name} cannot move the weights of {nodes.optimizer_name(state)}, whose "
                "own search would not know of it: use a rule that takes gradients, or change the "
                "loss's variables"
            )

        def apply_to_buffers(trained: Buffers) -> Buffers:
            weights = self._context.fixed_weights | trained
            tree = self._view.to_tree({key: widen(weights[key]) for key in self._view.keys})
            new = self._to_float_buffers(function(tree), f"what {self._name} makes of the weights")
            return {key: new.get(key, x) for key, x in trained.items()}

        return map_points(state, apply_to_buffers, latest_call(state))

    def reset(self, state: State) -> State:
        """Returns a fresh state that keeps the weights, and the entries declared as `lasting`."""
        refuse_reset_of_optax(self._template, self._context, state)
        return nodes.map_nodes(_keep_lasting, self.init(self.params(state)), state)

    def get_params(self, state: State) -> Any:
        """Returns the weights in the user's tree structure and dtypes, as a loss takes them.

        Inside `partition`, the leaves of other groups are None.
        """
        integers = {
            key: x for key, x in self._context.fixed_weights.items() if not is_inexact(x.dtype)
        }
        layout = self._context.layout
        return layout.tree(layout.to_user_dtypes(integers | self._weight_buffers(state)))

    def norm(self, state: State) -> Array:
        """Returns the L2 norm of all the weights, even those that a sparse wrapper cannot see."""
        return self.norms(state)[0]

    def norms(self, state: State, *trees: Any) -> list[Array]:
        """Returns `norm(state)`, and then the norm of the trained leaves of each of these trees.

        A GPU takes the first two in the very kernel that computes the new weights, and each other
        one in a kernel that reads that tree anyway.
        """
        weights, rest = widen_tree(self._weight_buffers(state)), []
        for key, selection in self._context.rows.items():
            if key in weights and selection.ids is not None:
                weights[key] = jnp.where(selection.is_named, weights[key], 0)
                rest.append(norms_of_other_rows(selection))
        rest += [weights.pop(key) for key in list(weights) if key in self._context.fixed_weights]
        buffers = [weights, *(self._view.to_buffers(tree, "a tree to measure") for tree in trees)]
        norm, *others = l2_norms([[x[key] for key in weights] for x in buffers])
        return [l2_norm([norm, *rest]) if rest else norm, *others]

    def _weight_buffers(self, state: State) -> Buffers:
        """Returns the weights of all the wrapper's buffers, including frozen and hidden ones."""
        weights = self._context.fixed_weights | self._stage.params(self._context, state)
        return {key: weights[key] for key in (*self._view.keys, *self._view.hidden_keys)}

    def split(self, tree: Any) -> Any:
        """Returns a tree like the gradients in the user's structure, with an array for each leaf.

        An elementwise wrapper needs this to tell leaves apart, since its trees hold shared buffers.
        """
        return self._context.layout.tree(self._view.to_buffers(tree, "the tree to split"))

    def join(self, tree: Any) -> Any:
        """Returns a tree in the user's structure as one like the gradients. It undoes `split`."""
        layout = self._context.layout
        return self._view.to_tree(layout.join(layout.tree_def.flatten_up_to(tree)))


def _check_is_state(state: Any) -> None:
    """Refuses anything but an inner optimizer's state, as when a wrapper swaps two arguments."""
    if not isinstance(state, Node):
        raise TypeError(f"inner got {describe(state)} for its state: check the arguments' order")


def _keep_lasting(fresh: Node, old: Node) -> Node:
    """Returns the fresh node with the old node's values for the entries that outlive a reset."""
    lasting = fresh.roles.lasting_among(fresh.entries)
    return fresh.with_entries({name: old.entries[name] for name in lasting})
