"""Lifts a rule on one array, such as `adam`, to a stage.

The author's `init`, `update` and `get_params` work on an *array state*: the rule's slots for one
array, such as `(x, m, v)`. `ArrayRule` calls them once for each buffer, and converts between those
array states and a node. `ArrayRule._update_array_states` is where a gradient meets the author's
arithmetic. The checks of what the author has promised are in `rule_checks.py`.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from .._arguments.kinds import LeafOption, StaticValues
from .._arguments.recipe import Recipe
from .._numerics.arrays import as_strongly_typed, is_traced, shapes_and_dtypes, widen_tree
from .._numerics.paths import simple_paths
from .._numerics.types import Array, Buffers, Slots, Step
from .._state import array_states
from .._state.grams import shard_gram_matrices
from .._state.node import Node
from . import meshes, rule_checks
from .context import StageContext, leaf_options
from .maker_arguments import MakerArguments
from .stage import Stage, stored_like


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
        arguments, name = MakerArguments(self.template, context), self.template.maker.name
        states = self._init_array_states(context, arguments, params)
        probe_values = arguments.for_probe(next(iter(params), None))
        init, _, get_params = self._functions(arguments, probe_values)
        form = self.slot_names or array_states.find_form(list(states.values()), get_params)
        if self.slot_names and states:
            first_state = next(iter(states.values()))
            rule_checks.require_params_slot(name, self.slot_names, first_state, get_params)
        counters = {}
        if self.elementwise is True:
            counters = rule_checks.scalar_slots(name, self.slot_names, init)
        elif self.elementwise:
            tags = self.sharing_tags(context)
            for key in (key for key in states if tags[context.layout.leaf_indices[key][0]]):
                rule_checks.require_shape_of_weights(name, states[key], params[key])
        slots = [slot for slot in array_states.slot_names_of(form) if slot not in counters]
        node = Node(None, dict.fromkeys(slots), counters, form=form, evaluate=self.evaluate)
        node = node.with_array_states(states).with_counters(counters)
        if self.template.maker.bare:  # Its leaves and its state may be anything.
            return node
        return shard_gram_matrices(node, params, self.template.maker.roles.by_name)

    def _check_node(self, context: StageContext, node: Node) -> None:
        """Refuses a node that has other slots, or buffers that this rule cannot take."""
        if node.slot_order != self.slot_names:
            raise TypeError(f"{node.maker_name} was given a state made by another rule of its name")
        if context.rows or len(context.layout.leaf_indices) < len(context.layout.leaves):
            rule_checks.require_elementwise_leaves(context, node, self.sharing_tags(context))

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update` has run on each of its buffers."""
        self._check_node(context, node)
        states = node.array_states()
        if self.template.maker.bare:
            return node.with_array_states(self._update_bare(context, grads, states))
        run: Callable[..., Buffers] = functools.partial(self._update_array_states, node)
        if self.elementwise is not True:  # Elementwise arithmetic needs no help on a mesh.
            run = meshes.on_shards(node, run, spreads_matrices=bool(self.together))
        return node.with_array_states(run(context, {key: grads[key] for key in states}, states))

    def _update_bare(self, context: StageContext, grads: Buffers, states: Buffers) -> Buffers:
        """Returns a bare rule's new array states. It calls its own schedules, so gets the step."""
        update = self.template.bare_functions[1]
        if any(leaf.dtype for leaf in context.layout.leaves):  # It is inside a wrapper.
            grads = widen_tree(grads)
        new = {key: update(context.step, g, states.get(key)) for key, g in grads.items()}
        return {key: array_states.check_structure(x, states.get(key)) for key, x in new.items()}

    def _update_array_states(
        self, node: Node, context: StageContext, grads: Buffers, states: Buffers
    ) -> Buffers:
        """Returns each buffer's array state after the author's `update`.

        The maker is called for each buffer, with that buffer's arguments. Its `update` gets arrays
        in float32 at least. The results are cast back to the stored dtypes.
        """
        arguments, i = MakerArguments(self.template, context), i_of_rule(self.template, context)

        def call_update(options: StaticValues, traced: Any, g: Array, state: Slots) -> Any:
            """Returns what the author's `update` does, and the state in the form that it got."""
            g = widen_tree(g)
            init, update, _ = self._functions(arguments, options.values | traced, g)
            state = self._in_authors_container(node, state, jax.eval_shape(init, g))
            return update(i, g, widen_tree(state)), state

        @functools.partial(jax.jit, static_argnums=0)  # Traced once for each shape.
        def update_buffer(*call: Any) -> Slots:
            result, old = call_update(*call)
            return stored_like(old, self._run_alone(i, result), context)

        calls = {
            key: (*static_and_traced(arguments, arguments.for_buffer(key)), grads[key], state)
            for key, state in states.items()
        }
        self._check_update(node, context, update_buffer, calls)
        if not self.together and any(map(is_traced, grads.values())):
            return {key: update_buffer(*call) for key, call in calls.items()}
        # Otherwise the updates run side by side, so that those of matrices can meet in `together`.
        begun = {key: call_update(*call) for key, call in calls.items()}
        new = self._run_generators(i, {key: result for key, (result, _) in begun.items()})
        return {key: stored_like(old, new[key], context) for key, (_, old) in begun.items()}

    def _check_update(self, node: Node, context: StageContext, update: Any, calls: Buffers) -> None:
        """Tests the promise of `elementwise` on one buffer, which `update(*calls[key])` updates."""
        if node.counters and calls:
            rule_checks.require_common_scalars(node, update, next(iter(calls.values())))
        for key, (*_, g, _) in calls.items():
            is_promised = self.elementwise is True or len(context.layout.leaf_indices[key]) > 1
            if is_promised and is_traced(g) and g.size > 1:
                rule_checks.require_elementwise(node, update.trace(*calls[key]).jaxpr, g.size)
                return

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

    def _run_alone(self, i: Step, result: Any) -> Slots:
        """Returns the new array state from what `update` returned, with no other beside it."""
        [new] = self._run_generators(i, {"alone": result}).values()
        return new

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
