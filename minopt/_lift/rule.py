"""Lifts a rule on one array to a stage."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import conform, is_split, is_traced, strong, widen_all
from .._base.checks import as_triple
from .._base.paths import static_entries
from .._base.types import Array, Buffers, Params, Slots
from .._recipes.arguments import Arguments
from .._recipes.hyperparams import LeafOption
from .._recipes.recipe import Recipe
from .._recipes.stage import Scope, Stage
from .._state.cells import Names, check_structure, find_form, slots_of, to_cell, to_entries
from .._state.node import Node


@dataclasses.dataclass
class ArrayRule:
    """A rule with its arguments, applied to each buffer."""

    template: Recipe
    names: Names | None = None
    # Or a function of a leaf and of its options, such as its axes, that says so.
    elementwise: bool | Callable[..., bool] = False
    evaluate: tuple[str, ...] = ()
    # `(i, cells, arguments) -> cells`, on all buffers at once, after their own updates.
    together: Callable[..., Buffers] | None = None

    def stage(self) -> Stage:
        return Stage(self.init, self.update, self.params, self.tags)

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
        return [shares or None for shares in map(self.elementwise, leaves, own)]

    def _functions(self, arguments: Arguments, own: Any, x: Any = None, i: Any = None) -> Any:
        if self.template.maker.bare:
            return self.bare_functions
        made = self.template.call(**arguments.merged(own, x, i))
        return as_triple(f"what {self.template.maker.name} returns", made)

    @functools.cached_property
    def bare_functions(self) -> Any:
        return self.template.call()  # Once, as in JAX's module.

    def init(self, scope: Scope, params: Buffers) -> Node:
        arguments, cells = Arguments(self.template, scope), {}
        for key, x in params.items():
            cell = self._functions(arguments, arguments.of_buffer(key))[0](x)
            cells[key] = cell if self.template.maker.bare else strong(cell)
        init, _, get_params = self._functions(arguments, {})
        form = self.names or find_form(list(cells.values()), get_params)
        if self.names and cells and not self.template.maker.is_built_in:
            self._check_order(next(iter(cells.values())), get_params)
        counters = self._scalars(init) if self.elementwise is True else {}
        slots = dict.fromkeys(name for name in slots_of(form) if name not in counters)
        node = Node(None, slots, counters, form=form, evaluate=self.evaluate)
        return node.with_cells(cells).put(None, **counters)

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
            elif shapes - {probe.shape}:
                raise TypeError(
                    f"with elementwise=True, each array in {self.template.maker.name}'s state "
                    "must have the parameter's shape, or be a scalar in a named slot"
                )
        entries = to_entries(self.names, init(jnp.asarray(probe))) if scalars else {}
        return {name: strong(entries[name]) for name in scalars}

    def _check_node(self, scope: Scope, node: Node) -> None:
        if node.names != self.names:
            raise TypeError(f"{node.kind} was given a state made by another rule of its name")
        members = [scope.layout.members[key] for key in node.buffer_keys]
        if shared := [n for group in members if len(group) > 1 for n in group]:
            tags = self.tags(scope.abstract_params())
            if mixed := [scope.layout.paths[n] for n in shared if not tags[n]]:
                raise TypeError(
                    f"{mixed[0]} shares a buffer in this state, but {node.kind} does not treat it "
                    "elementwise: use pack_optimizer_state(unpack_optimizer_state(state), "
                    "like=opt_init(params))"
                )

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        self._check_node(scope, node)
        arguments, cells = Arguments(self.template, scope), node.cells()
        if self.template.maker.bare:
            update = self.bare_functions[1]
            if any(leaf.dtype for leaf in scope.layout.leaves):  # It is inside a wrapper.
                grads = widen_all(grads)
            new = {key: update(scope.step, g, cells.get(key)) for key, g in grads.items()}
            return node.with_cells({k: check_structure(c, cells.get(k)) for k, c in new.items()})

        def update_one(static: Any, own: dict[str, Any], g: Array, cell: Slots) -> Slots:
            g = widen_all(g)
            init, update, _ = self._functions(arguments, dict(static) | own, g, scope.age)
            made = jax.eval_shape(init, g)
            if self.names:
                cell = to_cell(self.names, to_entries(self.names, cell), made)
            if jax.tree.structure(cell) != jax.tree.structure(made):
                raise TypeError(f"{node.kind} was given a state made with other arguments")

            def step(g: Array, cell: Slots) -> Slots:
                new = check_structure(update(scope.age, g, widen_all(cell)), cell)
                return conform(new, cell, scope.step)

            return step(g, cell) if self.elementwise is True else _placed(step, g, cell)

        # Under jit, it is traced once for each shape, however many buffers have it.
        traced = any(map(is_traced, grads.values()))
        apply = jax.jit(update_one, static_argnums=0) if traced else update_one
        own = {key: arguments.of_buffer(key) for key in cells}
        calls = {key: (*_by_type(own[key]), grads[key], cell) for key, cell in cells.items()}
        if node.counters and len(calls) > 1:
            _check_scalars(update_one, *next(iter(calls.values())), node)
        cells = {key: apply(*call) for key, call in calls.items()}
        if self.together and cells:
            merged = {key: arguments.merged(own[key]) for key in cells}
            cells = _placed(functools.partial(self.together, arguments=merged), scope.age, cells)
        return node.with_cells(cells)

    def params(self, scope: Scope, node: Node) -> Buffers:
        arguments, weights, made = Arguments(self.template, scope), {}, None
        for key, cell in node.cells().items():
            init, _, get_params = self._functions(arguments, arguments.of_buffer(key))
            if node.names:
                made = made or [jax.eval_shape(init, node.slots["params"][key])]
                cell = to_cell(node.names, to_entries(node.names, cell), made[0])
            weights[key] = get_params(cell)
        return weights


def _by_type(own: dict[str, Any]) -> tuple[Hashable, dict[str, Any]]:
    """A buffer's arguments as jit takes them: the static ones, and the numbers."""
    static = {name: x for name, x in own.items() if isinstance(x, bool | str)}
    return tuple(static.items()), {name: x for name, x in own.items() if name not in static}


def _placed(function: Callable[[Any, Slots], Slots], other: Any, cells: Slots) -> Slots:
    """On an explicit mesh, lets XLA place what a rule computes, such as a matrix product."""
    split = next(filter(is_split, jax.tree.leaves(cells)), None)
    if split is None:
        return function(other, cells)
    sharding = jax.typeof(split).sharding
    placed = jax.tree.map(lambda x: sharding.update(spec=jax.typeof(x).sharding.spec), cells)
    return jax.sharding.auto_axes(function, out_sharding=placed)(other, cells)


def _check_scalars(update: Any, static: Any, own: Any, g: Array, cell: Slots, node: Node) -> None:
    """Refuses a scalar slot that each buffer would compute differently: it is kept once."""

    def scalars(own: Any, g: Array, arrays: dict[str, Any]) -> list[Any]:
        new = update(static, own, g, to_cell(node.form, arrays | node.counters))
        return [to_entries(node.form, new)[name] for name in node.counters]

    arrays = {name: x for name, x in to_entries(node.form, cell).items() if name in node.slots}
    batch = jax.tree.map(lambda x: jnp.asarray(x)[None], (own, g, arrays))
    try:  # vmap knows which results depend on what it maps.
        jax.eval_shape(jax.vmap(scalars, out_axes=None), *batch)
    except ValueError as error:
        if "out_axes" not in str(error):
            raise
        raise TypeError(
            f"a scalar slot of {node.kind}, among {list(node.counters)}, depends on the arrays "
            "or on a per_leaf value. For a sum over the tree, use whole_tree=True"
        ) from None
