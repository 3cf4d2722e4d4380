"""Lifts a rule on one array, such as `adam`, to a stage.

The author's `init`, `update` and `get_params` work on an *array state*: the rule's slots for one
array, such as `(x, m, v)`. `ArrayRule` calls them once for each buffer, and converts between those
array states and a node. `ArrayRule._update_array_states` is where a gradient meets the author's
arithmetic.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.kinds import LeafOption, StaticValues
from .._arguments.recipe import Recipe
from .._numerics import workarounds
from .._numerics.arrays import (
    as_strongly_typed,
    is_traced,
    match_dtypes,
    shapes_and_dtypes,
    widen_tree,
)
from .._numerics.jaxprs import equations, mixes_elements
from .._numerics.paths import simple_paths
from .._numerics.types import Array, Buffers, Slots, Step
from .._state import array_states
from .._state.array_states import to_array_state, to_entries
from .._state.grams import shard_gram_matrices
from .._state.node import Node
from . import meshes
from .context import StageContext, leaf_options
from .maker_arguments import MakerArguments
from .meshes import run_automatically_if_sharded
from .stage import Stage


@dataclasses.dataclass(eq=False)
class ArrayRule(Stage):
    """Applies a rule on one array to each buffer."""

    slot_names: array_states.SlotNames | None = None  # None if the author named no slots.
    # It may be a function of a leaf and of that leaf's options, which decides for each leaf.
    elementwise: bool | Callable[..., Any] = False
    evaluate: tuple[str, ...] = ()  # The slots whose sum is the weights to evaluate with.
    # `together(i, values)` gets what each buffer's update yields, and returns an answer for each.
    together: Callable[..., Buffers] | None = None
    # `check_params(params, paths, arguments)` raises if the rule cannot serve these leaves.
    check_params: Callable[..., None] | None = None

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        """Returns True for each leaf that the rule treats elementwise, and None for the others."""
        return [bool(answer) or None for answer in self.elementwise_per_leaf(context)]

    def elementwise_per_leaf(self, context: StageContext) -> list[Any]:
        """Returns what the author says of each leaf: a flag, or an elementwise rule's name."""
        if not callable(self.elementwise):
            return [self.elementwise] * len(context.layout.leaves)
        options = {name: context.per_leaf(x) for name, _, x in leaf_options(self.template)}
        return [
            self.elementwise(leaf, {name: values[n] for name, values in options.items()})
            for n, leaf in enumerate(jax.tree.leaves(context.abstract_params()))
        ]

    def _functions(self, arguments: MakerArguments, leaf_values: Any, gradient: Any = None) -> Any:
        """Calls the maker for one buffer, and returns its `(init, update, get_params)`."""
        return arguments.call_maker(arguments.combined_with(leaf_values, gradient))

    def _init_array_states(
        self, context: StageContext, arguments: MakerArguments, params: Buffers
    ) -> Buffers:
        """Returns what the author's `init` makes of each buffer of weights."""
        if self.check_params and params:
            layout, all_paths = context.layout, simple_paths(context.layout.tree_def)
            indices = sorted(n for key in params for n in layout.leaf_indices[key])
            own_params = layout.tree(shapes_and_dtypes(params))
            self.check_params(own_params, [all_paths[n] for n in indices], self.template.arguments)
        states = {}
        for key, x in params.items():
            init = self._functions(arguments, arguments.for_buffer(key))[0]
            with note_leaf_on_error(self.template, context, key):
                states[key] = init(x) if self.template.maker.bare else as_strongly_typed(init(x))
        return states

    def start(self, context: StageContext, params: Buffers) -> Node:
        """Returns a fresh node, after checking the author's state against what they declared."""
        arguments = MakerArguments(self.template, context)
        states = self._init_array_states(context, arguments, params)
        probe_values = arguments.for_probe(next(iter(params), None))
        init, _, get_params = self._functions(arguments, probe_values)
        form = self.slot_names or array_states.find_form(list(states.values()), get_params)
        if self.slot_names and states:
            self._refuse_misordered_slots(next(iter(states.values())), get_params)
        tags = self.sharing_tags(context) if callable(self.elementwise) else None
        for key, state in states.items():
            if tags and tags[context.layout.leaf_indices[key][0]]:
                shapes = {x.shape for x in jax.tree.leaves(state)}
                self._check_elementwise_shapes(shapes, params[key].shape)
        counters = self._initial_scalar_slots(init) if self.elementwise is True else {}
        names = [name for name in array_states.slot_names_of(form) if name not in counters]
        node = Node(None, dict.fromkeys(names), counters, form=form, evaluate=self.evaluate)
        node = node.with_array_states(states).with_counters(counters)
        if self.template.maker.bare:  # Its leaves and its state may be anything.
            return node
        return shard_gram_matrices(node, params, self.template.maker.roles.by_name)

    def _refuse_misordered_slots(self, state: Slots, get_params: Any) -> None:
        """Raises if the author's `get_params` returns another slot than the one named "params".

        `set_params` and `eval_params` take that slot for the weights, so they would be wrong.
        """
        one_leaf_per_slot = dict.fromkeys(array_states.to_entries(self.slot_names, state), 0)
        dummy_state = array_states.to_array_state(self.slot_names, one_leaf_per_slot, state)
        position = array_states.find_form([dummy_state], get_params)
        if position is not None and (name := list(one_leaf_per_slot)[position]) != "params":
            raise TypeError(
                f"the get_params of {self.template.maker.name} returns the slot {name!r} and not "
                f'"params": give the slots {self.slot_names} in the order of the state'
            )

    def _initial_scalar_slots(self, init: Any) -> dict[str, Array]:
        """Returns the initial values of those slots of an elementwise rule that are scalars.

        They become the node's counters. They are found by calling `init` on a vector, since the
        real weights may be scalars themselves. All other slots must have that vector's shape, and
        so must a scalar in a rule that named no slots. This is only for `elementwise=True`.
        """
        probe = np.zeros(2, jax.dtypes.canonicalize_dtype(float))
        abstract_entries = array_states.to_entries(self.slot_names, jax.eval_shape(init, probe))
        scalar_names = []
        for name, entry in abstract_entries.items():
            shapes = {x.shape for x in jax.tree.leaves(entry)}
            if self.slot_names and shapes == {()}:
                scalar_names.append(name)
            else:
                self._check_elementwise_shapes(shapes, probe.shape)
        if not scalar_names:
            return {}
        entries = array_states.to_entries(self.slot_names, init(jnp.asarray(probe)))
        return {name: as_strongly_typed(entries[name]) for name in scalar_names}

    def _check_elementwise_shapes(self, shapes: set[Any], weights_shape: tuple[int, ...]) -> None:
        """Refuses an elementwise rule whose state has arrays of another shape than the weights."""
        if shapes - {weights_shape}:
            raise TypeError(
                f"where {self.template.maker.name} is elementwise, each array in its state must "
                "have the parameter's shape or, with elementwise=True, be a scalar in a named slot"
            )

    def _check_node(self, context: StageContext, node: Node) -> None:
        """Refuses a node that this rule cannot update.

        That is one with other slots, or one in which a leaf that the rule does not treat
        elementwise shares a buffer or has a `rows(...)` gradient.
        """
        if node.slot_order != self.slot_names:
            raise TypeError(f"{node.maker_name} was given a state made by another rule of its name")
        layout = context.layout
        keys = [k for k in node.buffer_keys if len(layout.leaf_indices[k]) > 1 or k in context.rows]
        tags = self.sharing_tags(context) if keys else []
        not_elementwise = [
            (key, n) for key in keys for n in layout.leaf_indices[key] if not tags[n]
        ]
        if not_elementwise:
            key, n = not_elementwise[0]
            if key in context.rows:
                raise TypeError(
                    f"{node.maker_name} cannot take the rows(...) of {layout.names[n]}, which it "
                    "does not treat elementwise: give it an elementwise rule, or a dense gradient"
                )
            raise TypeError(
                f"{layout.names[n]} shares a buffer in this state, but {node.maker_name} does not "
                "treat it elementwise: use pack_optimizer_state(unpack_optimizer_state(state), "
                "like=opt_init(params))"
            )

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update` has run on each of its buffers."""
        self._check_node(context, node)
        states = node.array_states()
        if self.template.maker.bare:
            return node.with_array_states(self._update_bare(context, grads, states))

        run = functools.partial(self._update_array_states, node)
        grads = {key: grads[key] for key in states}
        if self.elementwise is True:  # Elementwise arithmetic needs no help on an explicit mesh.
            return node.with_array_states(run(context, grads, states))
        if context.shard_axes:  # A stack of matrices may be split along its `b` axes.
            letters = self.letters_by_path(context, node)
            whole = {key: x for key, x in states.items() if "b" not in letters.get(key, "")}
            meshes.refuse_mixing(node, context, whole, lambda: run(context, grads, whole))
        return node.with_array_states(
            run_automatically_if_sharded(
                run, context, grads, states, spreads_matrices=bool(self.together)
            )
        )

    def _update_bare(self, context: StageContext, grads: Buffers, states: Buffers) -> Buffers:
        """Returns a bare rule's new array states. It calls its own schedules, so gets the step."""
        update = self.template.bare_functions[1]
        if any(leaf.dtype for leaf in context.layout.leaves):  # It is inside a wrapper.
            grads = widen_tree(grads)
        new_states = {key: update(context.step, g, states.get(key)) for key, g in grads.items()}
        return {
            key: array_states.check_structure(new, states.get(key))
            for key, new in new_states.items()
        }

    def _update_array_states(
        self, node: Node, context: StageContext, grads: Buffers, states: Buffers
    ) -> Buffers:
        """Returns each buffer's array state after the author's `update`.

        The maker is called for each buffer, with that buffer's arguments. Its `update` gets arrays
        in float32 at least. The results are cast back to the stored dtypes.
        """
        arguments, i = MakerArguments(self.template, context), i_of_rule(self.template, context)

        def update_group(options: StaticValues, calls: dict[str, Any]) -> Buffers:
            """Updates several buffers side by side, so that they can meet in `together`."""
            old_states, results = {}, {}
            for key, (traced, g, state) in calls.items():
                g = widen_tree(g)
                init, update, _ = self._functions(arguments, options.values[key].values | traced, g)
                old_states[key] = self._in_authors_container(node, state, jax.eval_shape(init, g))
                results[key] = update(i, g, widen_tree(old_states[key]))
            new_states = self._run_generators(i, results)
            return {
                key: match_dtypes(
                    array_states.check_structure(new_states[key], old), old, context.call_count
                )
                for key, old in old_states.items()
            }

        options, calls = {}, {}
        for key, state in states.items():
            options[key], traced = static_and_traced(arguments, arguments.for_buffer(key))
            calls[key] = traced, grads[key], state

        def alone(key: str) -> tuple[StaticValues, dict[str, Any]]:
            """Returns a group of one buffer without its key, so that equal ones share a trace."""
            return StaticValues({"": options[key]}), {"": calls[key]}

        # With this inner `jit`, the rule is traced once for each shape, and not for each buffer.
        jitted_update = jax.jit(update_group, static_argnums=0)
        is_eager = not any(map(is_traced, grads.values()))
        if node.counters and calls:
            check_scalar_slots(update_group, *alone(next(iter(calls))), node)
        if not is_eager and (checked_key := self._buffer_to_check(context, grads)):
            jaxpr = jitted_update.trace(*alone(checked_key)).jaxpr
            require_elementwise(self.template.maker.name, jaxpr, grads[checked_key].size)
        if self.together or is_eager:
            return update_group(StaticValues(options), calls)
        return {key: jitted_update(*alone(key))[""] for key in calls}

    def _buffer_to_check(self, context: StageContext, grads: Buffers) -> str | None:
        """Returns the key of a buffer on which to test the promise of `elementwise`, if any.

        It is the first that has several elements, and that the rule claims to treat elementwise.
        """
        for key, g in grads.items():
            is_shared = len(context.layout.leaf_indices[key]) > 1
            if g.size > 1 and (self.elementwise is True or is_shared):
                return key
        return None

    def _in_authors_container(self, node: Node, state: Slots, like: Slots) -> Slots:
        """Returns an array state in the container that the author's `init` makes, as `like` is.

        A node gives named slots back as a plain tuple, but the author may expect a `NamedTuple` or
        a list. This raises if the structures still differ after that.
        """
        if self.slot_names:
            entries = array_states.to_entries(self.slot_names, state)
            state = array_states.to_array_state(self.slot_names, entries, like)
        if jax.tree.structure(state) != jax.tree.structure(like):
            raise TypeError(f"{node.maker_name} was given a state made with other arguments")
        return state

    def _run_generators(self, i: Step, results: Buffers) -> Buffers:
        """Returns the new array states, from what the author's `update` returned for each buffer.

        An `update` that has a `yield` returns a generator. Each generator is run up to its `yield`,
        `together` is called once on all the yielded values, and each is resumed with its answer.
        """
        new_states, name = dict(results), self.template.maker.name
        yielded: Buffers = {}
        for key, result in results.items():
            if inspect.isgenerator(result):
                has_returned, value = _resume(result, None)
                if has_returned:
                    new_states[key] = value
                else:
                    yielded[key] = value
        if yielded:
            if self.together is None:
                raise TypeError(f"the update of {name} yields, so @optimizer needs together=")
            answers = self.together(i, yielded)
            for key in yielded:
                has_returned, new_states[key] = _resume(results[key], answers[key])
                if not has_returned:
                    raise TypeError(f"the update of {name} may yield only once")
        return new_states

    def weights(self, context: StageContext, node: Node) -> Buffers:
        """Returns what the author's `get_params` gives for each buffer."""
        arguments = MakerArguments(self.template, context)
        weights: Buffers = {}
        like = None  # It shows only the type of container, so the first buffer's does for all.
        for key, state in node.array_states().items():
            init, _, get_params = self._functions(arguments, arguments.for_buffer(key))
            if node.slot_order:
                if not weights:
                    like = jax.eval_shape(init, node.slots["params"][key])
                entries = array_states.to_entries(node.slot_order, state)
                state = array_states.to_array_state(node.slot_order, entries, like)
            weights[key] = get_params(state)
        return weights


def i_of_rule(template: Recipe, context: StageContext) -> Step:
    """Returns what a rule's `update` gets as `i`. A bare rule calls its own schedules."""
    if template.maker.bare:
        return context.step
    return context.update_count if template.maker.roles.reads_count else None


def static_and_traced(
    arguments: MakerArguments, buffer_values: dict[str, Any]
) -> tuple[StaticValues, dict[str, Any]]:
    """Returns one buffer's arguments in two parts for `jit`: the static ones, and the traced.

    The static ones are the options that are not arrays, since a maker may branch on those.
    """
    static = {
        name: value
        for name, value in buffer_values.items()
        if isinstance(arguments.kind(name), LeafOption) and not hasattr(value, "dtype")
    }
    traced = {name: value for name, value in buffer_values.items() if name not in static}
    return StaticValues(static), traced


def _resume(generator: Any, sent: Any) -> tuple[bool, Any]:
    """Sends a value to a generator. Returns whether it ended, and what it returned or yielded."""
    try:
        return False, generator.send(sent)
    except StopIteration as end:
        return True, end.value


@contextlib.contextmanager
def note_leaf_on_error(template: Recipe, context: StageContext, key: str) -> Iterator[None]:
    """Adds a note to any error in its block, which names the rule and the buffer's first leaf."""
    try:
        yield
    except Exception as error:
        n = context.layout.leaf_indices[key][0]
        path, shape = context.layout.names[n], context.layout.leaves[n].shape
        error.add_note(f"{template.maker.name} was working on {path}, of shape {shape}")
        raise


def require_elementwise(rule_name: str, jaxpr: Any, size: int) -> None:
    """Raises if the traced update of a buffer with `size` elements mixes those elements."""
    if mixing := next((e for e in equations(jaxpr) if mixes_elements(e, size)), None):
        raise TypeError(
            f"{rule_name} is declared elementwise, but its update applies {mixing.primitive.name} "
            "to the array. That mixes the small leaves which share a buffer: remove "
            "elementwise=True"
        )


def check_scalar_slots(
    update_group: Callable[..., Slots], options: Any, group: dict[str, Any], node: Node
) -> None:
    """Refuses a scalar slot that each buffer would compute differently.

    An elementwise rule's scalar slot, such as a count, is stored once for all buffers, as a
    counter. So it must not depend on a buffer's gradient, arrays or arguments.

    `update_group(options, group)` updates a group of one buffer, whose key is "".
    """
    form, (traced, gradient, array_state) = node.rule_form, group[""]

    def new_scalars(traced: Any, gradient: Array, arrays: dict[str, Any]) -> list[Any]:
        call = traced, gradient, to_array_state(form, arrays | node.counters)
        new_state = update_group(options, {"": call})[""]
        return [to_entries(form, new_state)[name] for name in node.counters]

    arrays = {name: x for name, x in to_entries(form, array_state).items() if name in node.slots}
    if workarounds.depends_on(new_scalars, traced, gradient, arrays):
        raise TypeError(
            f"a scalar slot of {node.maker_name}, among {list(node.counters)}, depends on the "
            "arrays, a per_leaf value or a seed. For a sum over the tree, use whole_tree=True"
        )
