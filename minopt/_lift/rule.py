"""Lifts a rule on one array to a stage."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import as_strongly_typed, is_traced, match_dtypes, widen_tree
from .._base.paths import python_values_per_leaf
from .._base.types import Array, Buffers, Params, Slots, Step
from .._recipes.arguments import MakerArguments
from .._recipes.kinds import LeafOption, StaticValues
from .._recipes.recipe import Recipe
from .._recipes.stage import Stage, StageContext
from .._state.array_states import (
    SlotNames,
    check_structure,
    find_form,
    slot_names_of,
    to_array_state,
    to_entries,
)
from .._state.grams import shard_gram_matrices
from .._state.node import Node
from .explicit import run_automatically_if_sharded
from .promises import check_scalar_slots, warn_unless_elementwise


@dataclasses.dataclass
class ArrayRule:
    """A rule with its arguments, applied to each buffer."""

    template: Recipe
    names: SlotNames | None = None
    # Or a function of a leaf and of its options, such as its axes, that says so.
    elementwise: bool | Callable[..., bool] = False
    evaluate: tuple[str, ...] = ()
    # `(i, works) -> results`, on what all the buffers' updates yield.
    together: Callable[..., Buffers] | None = None

    def stage(self) -> Stage:
        return Stage(self.init, self.update, self.params, self.sharing_tags, array_rule=self)

    def sharing_tags(self, params: Params) -> list[Hashable]:
        leaves = jax.tree.leaves(params)
        if not callable(self.elementwise):
            return [self.elementwise or None] * len(leaves)
        options = {
            name: python_values_per_leaf(name, value, params)
            for name, value in self.template.arguments.items()
            if isinstance(self.template.maker.kinds.get(name), LeafOption) and value is not None
        }
        own = [{name: row[n] for name, row in options.items()} for n in range(len(leaves))]
        return [bool(shares) or None for shares in map(self.elementwise, leaves, own)]

    def _functions(self, arguments: MakerArguments, own: Any, x: Any = None, i: Any = None) -> Any:
        return arguments.call_maker(arguments.combined_with(own, x, i))

    def _init_array_states(
        self, context: StageContext, arguments: MakerArguments, params: Buffers
    ) -> Buffers:
        array_states = {}
        for key, x in params.items():
            init = self._functions(arguments, arguments.for_buffer(key))[0]
            with note_leaf_on_error(self.template, context, key):
                array_states[key] = (
                    init(x) if self.template.maker.bare else as_strongly_typed(init(x))
                )
        return array_states

    def init(self, context: StageContext, params: Buffers) -> Node:
        arguments = MakerArguments(self.template, context)
        array_states = self._init_array_states(context, arguments, params)
        own = arguments.for_probe(next(iter(params), None))
        init, _, get_params = self._functions(arguments, own)
        form = self.names or find_form(list(array_states.values()), get_params)
        if self.names and array_states:
            self._check_order(next(iter(array_states.values())), get_params)
        tags = self.sharing_tags(context.abstract_params()) if callable(self.elementwise) else None
        for key, array_state in array_states.items():
            if tags and tags[context.layout.leaf_indices[key][0]]:
                self._check_shapes(
                    {x.shape for x in jax.tree.leaves(array_state)}, params[key].shape
                )
        counters = self._scalars(init) if self.elementwise is True else {}
        slots = dict.fromkeys(name for name in slot_names_of(form) if name not in counters)
        node = Node(None, slots, counters, form=form, evaluate=self.evaluate)
        node = node.with_array_states(array_states).with_counters(counters)
        if self.template.maker.bare:  # Its leaves and its state may be anything.
            return node
        return shard_gram_matrices(node, params, self.template.maker.roles.by_name)

    def _check_order(self, array_state: Slots, get_params: Any) -> None:
        """`set_params` and `eval_params` take the slot "params" for the weights."""
        marks = dict.fromkeys(to_entries(self.names, array_state), 0)  # One leaf for each slot.
        position = find_form([to_array_state(self.names, marks, array_state)], get_params)
        if position is not None and (name := list(marks)[position]) != "params":
            warnings.warn(
                f"the get_params of {self.template.maker.name} returns the slot {name!r} and not "
                f'"params": give the slots {self.names} in the order of the state',
                stacklevel=1,
            )

    def _scalars(self, init: Any) -> dict[str, Array]:
        """The slots of an elementwise rule that hold one number for all elements."""
        probe = np.zeros(2, jax.dtypes.canonicalize_dtype(float))
        scalars = []
        for name, entry in to_entries(self.names, jax.eval_shape(init, probe)).items():
            shapes = {x.shape for x in jax.tree.leaves(entry)}
            if self.names and shapes == {()}:
                scalars.append(name)
            else:
                self._check_shapes(shapes, probe.shape)
        entries = to_entries(self.names, init(jnp.asarray(probe))) if scalars else {}
        return {name: as_strongly_typed(entries[name]) for name in scalars}

    def _check_shapes(self, shapes: set[Any], weights: tuple[int, ...]) -> None:
        if shapes - {weights}:
            raise TypeError(
                f"where {self.template.maker.name} is elementwise, each array in its state must "
                "have the parameter's shape or, with elementwise=True, be a scalar in a named slot"
            )

    def _check_node(self, context: StageContext, node: Node) -> None:
        if node.slot_order != self.names:
            raise TypeError(f"{node.maker_name} was given a state made by another rule of its name")
        layout = context.layout
        keys = [k for k in node.buffer_keys if len(layout.leaf_indices[k]) > 1 or k in context.rows]
        tags = self.sharing_tags(context.abstract_params()) if keys else []
        if mixed := [(key, n) for key in keys for n in layout.leaf_indices[key] if not tags[n]]:
            key, n = mixed[0]
            if key in context.rows:
                raise TypeError(
                    f"{node.maker_name} cannot take the rows(...) of {layout.paths[n]}, which it does "
                    "not treat elementwise: give it an elementwise rule, or a dense gradient"
                )
            raise TypeError(
                f"{layout.paths[n]} shares a buffer in this state, but {node.maker_name} does not treat "
                "it elementwise: use pack_optimizer_state(unpack_optimizer_state(state), "
                "like=opt_init(params))"
            )

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        self._check_node(context, node)
        array_states = node.array_states()
        if self.template.maker.bare:
            update = self.template.bare_functions[1]
            if any(leaf.dtype for leaf in context.layout.leaves):  # It is inside a wrapper.
                grads = widen_tree(grads)
            new = {key: update(context.step, g, array_states.get(key)) for key, g in grads.items()}
            return node.with_array_states(
                {k: check_structure(c, array_states.get(k)) for k, c in new.items()}
            )

        def run(context: StageContext, grads: Buffers, array_states: Buffers) -> Buffers:
            return self._update_array_states(context, node, grads, array_states)

        grads = {key: grads[key] for key in array_states}
        if self.elementwise is True:
            return node.with_array_states(run(context, grads, array_states))
        return node.with_array_states(
            run_automatically_if_sharded(
                run, context, grads, array_states, deals=bool(self.together)
            )
        )

    def _update_array_states(
        self, context: StageContext, node: Node, grads: Buffers, array_states: Buffers
    ) -> Buffers:
        arguments = MakerArguments(self.template, context)

        def update_all(calls: dict[str, Any]) -> Buffers:
            old, new = {}, {}
            for key, (static, own, g, array_state) in calls.items():
                g = widen_tree(g)
                init, update, _ = self._functions(arguments, static.values | own, g, context.age)
                old[key] = self._as_made(node, array_state, jax.eval_shape(init, g))
                new[key] = update(context.age, g, widen_tree(old[key]))
            new = self._finished(context.age, new)
            return {
                k: match_dtypes(check_structure(new[k], x), x, context.step) for k, x in old.items()
            }

        def update_one(*call: Any) -> Slots:
            return update_all({"": call})[""]

        calls = {
            key: (*static_and_traced(arguments, arguments.for_buffer(key)), grads[key], array_state)
            for key, array_state in array_states.items()
        }
        traced = jax.jit(update_one, static_argnums=0)  # Once a shape, however many have it.
        is_eager = not any(map(is_traced, grads.values()))
        if node.counters and calls:
            check_scalar_slots(update_one, *next(iter(calls.values())), node, len(calls) > 1)
        if not is_eager and (key := self._buffer_to_check(context, grads)):
            jaxpr = traced.trace(*calls[key]).jaxpr
            warn_unless_elementwise(self.template.maker.name, jaxpr, grads[key].size)
        if self.together or is_eager:
            return update_all(calls)
        return {key: traced(*call) for key, call in calls.items()}

    def _buffer_to_check(self, context: StageContext, grads: Buffers) -> str | None:
        """Returns the key of a buffer of several elements that the rule has called elementwise."""
        for key, g in grads.items():
            if g.size > 1 and (
                self.elementwise is True or len(context.layout.leaf_indices[key]) > 1
            ):
                return key
        return None

    def _as_made(self, node: Node, array_state: Slots, made: Slots) -> Slots:
        """The cell in the kind of tuple that `init` makes."""
        if self.names:
            array_state = to_array_state(self.names, to_entries(self.names, array_state), made)
        if jax.tree.structure(array_state) != jax.tree.structure(made):
            raise TypeError(f"{node.maker_name} was given a state made with other arguments")
        return array_state

    def _finished(self, i: Step, updates: Buffers) -> Buffers:
        """The new cells. Updates that are generators meet, where they yield, in `together`."""
        array_states, name = dict(updates), self.template.maker.name
        works: Buffers = {}
        for key, update in updates.items():
            if inspect.isgenerator(update):
                done, value = _resume(update, None)
                (array_states if done else works)[key] = value
        if works:
            if self.together is None:
                raise TypeError(f"the update of {name} yields, so @optimizer needs together=")
            results = self.together(i, works)
            for key in works:
                done, array_states[key] = _resume(updates[key], results[key])
                if not done:
                    raise TypeError(f"the update of {name} may yield only once")
        return array_states

    def params(self, context: StageContext, node: Node) -> Buffers:
        arguments, weights, made = MakerArguments(self.template, context), {}, None
        for key, array_state in node.array_states().items():
            init, _, get_params = self._functions(arguments, arguments.for_buffer(key))
            if node.slot_order:
                made = made or [jax.eval_shape(init, node.slots["params"][key])]
                array_state = to_array_state(
                    node.slot_order, to_entries(node.slot_order, array_state), made[0]
                )
            weights[key] = get_params(array_state)
        return weights


def static_and_traced(
    arguments: MakerArguments, own: dict[str, Any]
) -> tuple[StaticValues, dict[str, Any]]:
    """Returns a buffer's own arguments as `jit` takes them: the static ones, and the traced."""
    static = {
        name: value
        for name, value in own.items()
        if isinstance(arguments.kind(name), LeafOption) and not hasattr(value, "dtype")
    }
    return StaticValues(static), {name: x for name, x in own.items() if name not in static}


def _resume(generator: Any, sent: Any) -> tuple[bool, Any]:
    """Whether the generator has ended, and what it returned or yielded."""
    try:
        return False, generator.send(sent)
    except StopIteration as end:
        return True, end.value


@contextlib.contextmanager
def note_leaf_on_error(template: Recipe, context: StageContext, key: str) -> Iterator[None]:
    """Tells, below an error from an author's function, which leaf it was given."""
    try:
        yield
    except Exception as error:
        n = context.layout.leaf_indices[key][0]
        path, shape = context.layout.paths[n], context.layout.leaves[n].shape
        error.add_note(f"{template.maker.name} was working on {path}, of shape {shape}")
        raise
