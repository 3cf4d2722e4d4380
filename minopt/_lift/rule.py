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

from .._base.arrays import conform, is_traced, strong, widen_all
from .._base.paths import static_entries
from .._base.types import Array, Buffers, Params, Slots, Step
from .._recipes.arguments import Arguments
from .._recipes.kinds import LeafOption, StaticValues
from .._recipes.recipe import Recipe
from .._recipes.stage import Scope, Stage
from .._state.cells import Names, check_structure, find_form, slots_of, to_cell, to_entries
from .._state.grams import with_grams_placed
from .._state.node import Node
from .explicit import placed
from .promises import check_scalar_slots, warn_unless_elementwise


@dataclasses.dataclass
class ArrayRule:
    """A rule with its arguments, applied to each buffer."""

    template: Recipe
    names: Names | None = None
    # Or a function of a leaf and of its options, such as its axes, that says so.
    elementwise: bool | Callable[..., bool] = False
    evaluate: tuple[str, ...] = ()
    # `(i, works) -> results`, on what all the buffers' updates yield.
    together: Callable[..., Buffers] | None = None

    def stage(self) -> Stage:
        return Stage(self.init, self.update, self.params, self.tags, on_arrays=self)

    def tags(self, params: Params) -> list[Hashable]:
        leaves = jax.tree.leaves(params)
        if not callable(self.elementwise):
            return [self.elementwise or None] * len(leaves)
        options = {
            name: static_entries(name, value, params)
            for name, value in self.template.arguments.items()
            if isinstance(self.template.maker.kinds.get(name), LeafOption) and value is not None
        }
        own = [{name: row[n] for name, row in options.items()} for n in range(len(leaves))]
        return [bool(shares) or None for shares in map(self.elementwise, leaves, own)]

    def _functions(self, arguments: Arguments, own: Any, x: Any = None, i: Any = None) -> Any:
        return arguments.call_maker(arguments.merged(own, x, i))

    def _init_cells(self, scope: Scope, arguments: Arguments, params: Buffers) -> Buffers:
        cells = {}
        for key, x in params.items():
            init = self._functions(arguments, arguments.of_buffer(key))[0]
            with noting(self.template, scope, key):
                cells[key] = init(x) if self.template.maker.bare else strong(init(x))
        return cells

    def init(self, scope: Scope, params: Buffers) -> Node:
        arguments = Arguments(self.template, scope)
        cells = self._init_cells(scope, arguments, params)
        own = arguments.for_probe(next(iter(params), None))
        init, _, get_params = self._functions(arguments, own)
        form = self.names or find_form(list(cells.values()), get_params)
        if self.names and cells:
            self._check_order(next(iter(cells.values())), get_params)
        tags = self.tags(scope.abstract_params()) if callable(self.elementwise) else None
        for key, cell in cells.items():
            if tags and tags[scope.layout.members[key][0]]:
                self._check_shapes({x.shape for x in jax.tree.leaves(cell)}, params[key].shape)
        counters = self._scalars(init) if self.elementwise is True else {}
        slots = dict.fromkeys(name for name in slots_of(form) if name not in counters)
        node = Node(None, slots, counters, form=form, evaluate=self.evaluate)
        node = node.with_cells(cells).with_counters(counters)
        if self.template.maker.bare:  # Its leaves and its state may be anything.
            return node
        return with_grams_placed(node, params, self.template.maker.roles.of)

    def _check_order(self, cell: Slots, get_params: Any) -> None:
        """`set_params` and `eval_params` take the slot "params" for the weights."""
        marks = dict.fromkeys(to_entries(self.names, cell), 0)  # One leaf for each slot.
        position = find_form([to_cell(self.names, marks, cell)], get_params)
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
        return {name: strong(entries[name]) for name in scalars}

    def _check_shapes(self, shapes: set[Any], weights: tuple[int, ...]) -> None:
        if shapes - {weights}:
            raise TypeError(
                f"where {self.template.maker.name} is elementwise, each array in its state must "
                "have the parameter's shape or, with elementwise=True, be a scalar in a named slot"
            )

    def _check_node(self, scope: Scope, node: Node) -> None:
        if node.names != self.names:
            raise TypeError(f"{node.kind} was given a state made by another rule of its name")
        layout = scope.layout
        keys = [k for k in node.buffer_keys if len(layout.members[k]) > 1 or k in scope.rows]
        tags = self.tags(scope.abstract_params()) if keys else []
        if mixed := [(key, n) for key in keys for n in layout.members[key] if not tags[n]]:
            key, n = mixed[0]
            if key in scope.rows:
                raise TypeError(
                    f"{node.kind} cannot take the rows(...) of {layout.paths[n]}, which it does "
                    "not treat elementwise: give it an elementwise rule, or a dense gradient"
                )
            raise TypeError(
                f"{layout.paths[n]} shares a buffer in this state, but {node.kind} does not treat "
                "it elementwise: use pack_optimizer_state(unpack_optimizer_state(state), "
                "like=opt_init(params))"
            )

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        self._check_node(scope, node)
        cells = node.cells()
        if self.template.maker.bare:
            update = self.template.bare_functions[1]
            if any(leaf.dtype for leaf in scope.layout.leaves):  # It is inside a wrapper.
                grads = widen_all(grads)
            new = {key: update(scope.step, g, cells.get(key)) for key, g in grads.items()}
            return node.with_cells({k: check_structure(c, cells.get(k)) for k, c in new.items()})

        def run(scope: Scope, grads: Buffers, cells: Buffers) -> Buffers:
            return self._update_cells(scope, node, grads, cells)

        grads = {key: grads[key] for key in cells}
        if self.elementwise is True:
            return node.with_cells(run(scope, grads, cells))
        return node.with_cells(placed(run, scope, grads, cells, deals=bool(self.together)))

    def _update_cells(self, scope: Scope, node: Node, grads: Buffers, cells: Buffers) -> Buffers:
        arguments = Arguments(self.template, scope)

        def update_all(calls: dict[str, Any]) -> Buffers:
            old, new = {}, {}
            for key, (static, own, g, cell) in calls.items():
                g = widen_all(g)
                init, update, _ = self._functions(arguments, static.values | own, g, scope.age)
                old[key] = self._as_made(node, cell, jax.eval_shape(init, g))
                new[key] = update(scope.age, g, widen_all(old[key]))
            new = self._finished(scope.age, new)
            return {k: conform(check_structure(new[k], x), x, scope.step) for k, x in old.items()}

        def update_one(*call: Any) -> Slots:
            return update_all({"": call})[""]

        calls = {
            key: (*static_and_traced(arguments, arguments.of_buffer(key)), grads[key], cell)
            for key, cell in cells.items()
        }
        traced = jax.jit(update_one, static_argnums=0)  # Once a shape, however many have it.
        is_eager = not any(map(is_traced, grads.values()))
        if node.counters and calls:
            check_scalar_slots(update_one, *next(iter(calls.values())), node, len(calls) > 1)
        if not is_eager and (key := self._buffer_to_check(scope, grads)):
            jaxpr = traced.trace(*calls[key]).jaxpr
            warn_unless_elementwise(self.template.maker.name, jaxpr, grads[key].size)
        if self.together or is_eager:
            return update_all(calls)
        return {key: traced(*call) for key, call in calls.items()}

    def _buffer_to_check(self, scope: Scope, grads: Buffers) -> str | None:
        """Returns the key of a buffer of several elements that the rule has called elementwise."""
        for key, g in grads.items():
            if g.size > 1 and (self.elementwise is True or len(scope.layout.members[key]) > 1):
                return key
        return None

    def _as_made(self, node: Node, cell: Slots, made: Slots) -> Slots:
        """The cell in the kind of tuple that `init` makes."""
        if self.names:
            cell = to_cell(self.names, to_entries(self.names, cell), made)
        if jax.tree.structure(cell) != jax.tree.structure(made):
            raise TypeError(f"{node.kind} was given a state made with other arguments")
        return cell

    def _finished(self, i: Step, updates: Buffers) -> Buffers:
        """The new cells. Updates that are generators meet, where they yield, in `together`."""
        cells, name = dict(updates), self.template.maker.name
        works: Buffers = {}
        for key, update in updates.items():
            if inspect.isgenerator(update):
                done, value = _resume(update, None)
                (cells if done else works)[key] = value
        if works:
            if self.together is None:
                raise TypeError(f"the update of {name} yields, so @optimizer needs together=")
            results = self.together(i, works)
            for key in works:
                done, cells[key] = _resume(updates[key], results[key])
                if not done:
                    raise TypeError(f"the update of {name} may yield only once")
        return cells

    def params(self, scope: Scope, node: Node) -> Buffers:
        arguments, weights, made = Arguments(self.template, scope), {}, None
        for key, cell in node.cells().items():
            init, _, get_params = self._functions(arguments, arguments.of_buffer(key))
            if node.names:
                made = made or [jax.eval_shape(init, node.slots["params"][key])]
                cell = to_cell(node.names, to_entries(node.names, cell), made[0])
            weights[key] = get_params(cell)
        return weights


def static_and_traced(
    arguments: Arguments, own: dict[str, Any]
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
def noting(template: Recipe, scope: Scope, key: str) -> Iterator[None]:
    """Tells, below an error from an author's function, which leaf it was given."""
    try:
        yield
    except Exception as error:
        n = scope.layout.members[key][0]
        path, shape = scope.layout.paths[n], scope.layout.leaves[n].shape
        error.add_note(f"{template.maker.name} was working on {path}, of shape {shape}")
        raise
