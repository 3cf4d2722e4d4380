"""Lifts a rule on one matrix to stacks, kernels and meshes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import conform, is_split, put, sharding_of, strong, wide_dtype, widen_all
from .._base.axes import as_letters, from_matrices, matrices_shape, to_matrices
from .._base.matrices import map_matrices
from .._base.paths import static_entries
from .._base.types import Array, Buffers, Params, Slots
from .._recipes.arguments import Arguments
from .._recipes.kinds import LeafOption, StaticValues
from .._recipes.stage import Scope, Stage
from .._recipes.template import Live, Seeded
from .._state.cells import check_structure, find_form
from .._state.node import Node
from .._state.roles import Roles
from .explicit import automatically, placed, spec_of
from .groups import grouped_stage
from .makers import OneTriple, signed, stage_maker
from .rule import ArrayRule, noting, static_and_traced


@stage_maker(roles=Roles(sparse=True))
def per_matrix(
    rule: OneTriple, axes: Annotated[Any, LeafOption()], otherwise: OneTriple = None
) -> Stage:
    """Runs `rule`, any rule on one array, on each matrix that `axes` names.

    On a mesh, each device gets whole matrices of its own. A slot with a matrix's shape is kept
    in its leaf's shape, and any other begins with the leaf's `b` axes. Wrappers go outside.

    Args:
        axes: as in `muon`. A leaf with no `i` is a stack of vectors: `"bo"`.
        otherwise: the triple for leaves that have None. By default `rule` gets them as they are.

    >>> opt = minopt.per_matrix(minopt.lamb(0.1), "bo")  # A trust ratio for each row.
    >>> x = jnp.array([[1.0], [10.0]])
    >>> print(*opt.params_fn(opt.update_fn(0, x, opt.init_fn(x))))
    [0.9] [9.]
    """
    name, on_arrays = rule.maker.name, rule.built.on_arrays
    if rule.inner:
        raise TypeError(f"per_matrix cannot lift the wrapper {name}: write {name}(per_matrix(...))")
    if on_arrays is None:
        raise TypeError(
            f"per_matrix cannot lift {name}, which works on the whole tree: give it a rule on "
            f"one array, and give {name} its leaves with otherwise="
        )
    if rule.arguments.get("axes") is not None:
        raise TypeError(f"per_matrix gives {name} one matrix at a time, so it takes no axes")
    letters = functools.partial(_letters, axes)
    lifted = rule.built  # To an elementwise rule, matrices make no difference.
    if on_arrays.elementwise is not True:
        lifted = signed(rule, MatrixRule(**_fields(on_arrays), letters=letters).stage())
    stages = {"": lifted} if otherwise is None else {"rule": lifted, "otherwise": otherwise.built}

    def labels(params: Params) -> list[str]:
        others = "" if otherwise is None else "otherwise"
        return [next(iter(stages)) if own else others for own in letters(params)]

    mismatch = "per_matrix was given a state made with other axes, or another otherwise="
    stage = grouped_stage(stages, labels, mismatch)

    def init(scope: Scope, params: Buffers) -> Node:
        _check_letters(scope, params, letters(scope.abstract_params()))
        return stage.init(scope, params)

    return stage._replace(init=init)


def _fields(rule: ArrayRule) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}


def _letters(axes: Any, params: Params) -> list[Any]:
    """Each leaf's letters, or None."""
    if axes is None:
        return ["io" if x.ndim == 2 else None for x in jax.tree.leaves(params)]
    return static_entries("axes", axes, params)


def _check_letters(scope: Scope, params: Buffers, letters: list[Any]) -> None:
    layout = scope.layout
    for n in (n for key in params for n in layout.members[key]):
        as_letters(f"axes of {layout.paths[n]}", letters[n], layout.leaves[n].shape, required="o")


class _Leaf:
    """One leaf as a stack of matrices."""

    made: Slots  # The shapes of one matrix's cell.

    def __init__(self, scope: Scope, arguments: Arguments, key: str, letters: str) -> None:
        self.letters, self.shape = letters, scope.layout.leaf(key).shape
        shape, self.depth = matrices_shape(self.shape, letters), letters.count("b")
        self.stack, self.matrix = shape[: self.depth], shape[self.depth :]
        self.stacked = jax.ShapeDtypeStruct(shape, wide_dtype(scope.layout.leaf(key).dtype))
        self.own = arguments.of_buffer(key)  # The arguments that differ between leaves.
        for name, value in self.own.items():
            if isinstance(arguments.template.arguments[name], Seeded):  # No two may be equal.
                numbers = np.arange(math.prod(self.stack), dtype=np.uint32).reshape(self.stack)
                self.own[name] = value + numbers * np.uint32(len(scope.layout.leaves))
            elif isinstance(arguments.template.arguments[name], Live):
                x = jnp.asarray(value)
                self.own[name] = self.split(jnp.broadcast_to(x, self.shape)) if x.ndim else x

    def split(self, x: Array) -> Array:
        return to_matrices(x, self.letters)

    def join(self, x: Array) -> Array:
        return from_matrices(x, self.letters, self.shape)

    def by_shape(
        self, like_weights: Callable[..., Any], other: Callable[..., Any], cell: Any
    ) -> Any:
        """Maps one function over the arrays that have a matrix's shape, and one over the rest."""
        return jax.tree.map(
            lambda one, x: (like_weights if one.shape == self.matrix else other)(x), self.made, cell
        )

    def opened(self, cell: Slots) -> Slots:
        """A cell from the state, with the stack's axes first in each array."""
        shapes = self.by_shape(lambda _: self.shape, lambda x: self.stack + x.shape, self.made)
        if jax.tree.map(jnp.shape, cell) != shapes:
            raise TypeError("per_matrix was given a state made with other axes")
        return self.by_shape(self.split, lambda x: x, cell)

    def stored(self, cell: Slots) -> Slots:
        return self.by_shape(self.join, lambda x: x, cell)

    def specs(self, of_weights: Any) -> Slots:
        return self.by_shape(lambda _: of_weights, lambda _: jax.P(), self.made)

    def beside(self, weights: Array, cell: Slots) -> Slots:
        return self.by_shape(lambda x: put(x, sharding_of(weights)), lambda x: x, cell)

    def each(self, function: Callable[[Any, Any], Any], stacked: Any) -> Any:
        """`function(own, one)` of each matrix, for work that is too small to deal out."""

        def of_one(mine: dict[str, Any], one: Any) -> Any:
            return function(self.own | mine, one)

        arrays = {name: x for name, x in self.own.items() if getattr(x, "ndim", 0)}
        return functools.reduce(lambda f, _: jax.vmap(f), self.stack, of_one)(arrays, stacked)


@dataclasses.dataclass(kw_only=True)
class MatrixRule(ArrayRule):
    """The same rule, applied to each matrix of the leaves that have letters."""

    letters: Callable[[Params], list[Any]]

    def tags(self, params: Params) -> list[Hashable]:
        pairs = zip(super().tags(params), self.letters(params), strict=True)
        return [None if letters else tag for tag, letters in pairs]

    def _divided(self, scope: Scope, buffers: Buffers) -> tuple[Buffers, Buffers]:
        """Those that have letters, and the rest."""
        letters, members = self.letters(scope.abstract_params()), scope.layout.members
        mine = {key: x for key, x in buffers.items() if letters[members[key][0]]}
        return mine, {key: x for key, x in buffers.items() if key not in mine}

    def _leaves(self, scope: Scope, arguments: Arguments, mine: Buffers) -> dict[str, _Leaf]:
        letters, members = self.letters(scope.abstract_params()), scope.layout.members
        leaves = {key: _Leaf(scope, arguments, key, letters[members[key][0]]) for key in mine}
        known: dict[Hashable, Slots] = {}  # So that `init` is traced once for all that are alike.
        for key, leaf in leaves.items():
            options = StaticValues({n: x for n, x in leaf.own.items() if not hasattr(x, "dtype")})
            if (kind := (leaf.stacked, leaf.depth, options)) not in known:
                with noting(self.template, scope, key):
                    known[kind] = self._made(arguments, leaf)
            leaf.made = known[kind]
        return leaves

    def _made(self, arguments: Arguments, leaf: _Leaf) -> Slots:
        cells = jax.eval_shape(lambda x: self._first_cells(arguments, leaf, x), leaf.stacked)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leaf.depth :], x.dtype), cells)

    def _first_cells(self, arguments: Arguments, leaf: _Leaf, stacked: Array) -> Slots:
        return leaf.each(lambda own, x: strong(self._functions(arguments, own)[0](x)), stacked)

    def _init_cells(self, scope: Scope, arguments: Arguments, params: Buffers) -> Buffers:
        """The slots that have a leaf's shape also get its sharding."""
        mine, rest = self._divided(scope, params)
        leaves = self._leaves(scope, arguments, mine)
        if any(map(is_split, mine.values())):
            specs = {key: leaves[key].specs(spec_of(x)) for key, x in mine.items()}
            cells = automatically(self._init_matrices, scope, specs, mine)
        else:
            cells = self._init_matrices(scope, mine)
            cells = {key: leaves[key].beside(x, cells[key]) for key, x in mine.items()}
        return params | cells | super()._init_cells(scope, arguments, rest)

    def _init_matrices(self, scope: Scope, params: Buffers) -> Buffers:
        arguments = Arguments(self.template, scope)
        return {
            key: leaf.stored(self._first_cells(arguments, leaf, leaf.split(params[key])))
            for key, leaf in self._leaves(scope, arguments, params).items()
        }

    def update(self, scope: Scope, grads: Buffers, node: Node) -> Node:
        self._check_node(scope, node)
        mine, rest = self._divided(scope, cells := node.cells())
        others = super().update(scope, {key: grads[key] for key in rest}, node.with_cells(rest))
        run = functools.partial(self._update_matrices, node)
        mine = placed(run, scope, {key: grads[key] for key in mine}, mine, deals=True)
        return node.with_cells(cells | others.cells() | mine)

    def _update_matrices(self, node: Node, scope: Scope, grads: Buffers, cells: Buffers) -> Buffers:
        arguments = Arguments(self.template, scope)
        i = scope.step if self.template.maker.bare else scope.age  # A bare rule reads schedules.

        def update_one(cell: Slots, g: Array, own: dict[str, Any], options: StaticValues) -> Slots:
            g = widen_all(g)
            update = self._functions(arguments, own | options.values, g, i)[1]
            new = self._finished(i, {"": update(i, g, widen_all(cell))})[""]
            return conform(check_structure(new, cell), cell, scope.step)

        leaves, works = self._leaves(scope, arguments, cells), {}
        for key, leaf in leaves.items():
            cell = leaf.opened(self._as_made(node, cells[key], leaf.made))
            options, own = static_and_traced(arguments, leaf.own)
            works[key] = cell, leaf.split(grads[key]), own, options
        depths = {key: leaf.depth for key, leaf in leaves.items()}
        new = map_matrices(update_one, works, stack_axes=depths)
        return {key: leaf.stored(new[key]) for key, leaf in leaves.items()}

    def params(self, scope: Scope, node: Node) -> Buffers:
        arguments = Arguments(self.template, scope)
        mine, rest = self._divided(scope, node.cells())
        weights = super().params(scope, node.with_cells(rest))

        def computed(own: dict[str, Any], cell: Slots) -> Array:
            return self._functions(arguments, own)[2](cell)

        for key, leaf in self._leaves(scope, arguments, mine).items():
            cell = self._as_made(node, mine[key], leaf.made)
            get_params = self._functions(arguments, arguments.of_buffer(key))[2]
            if find_form([cell], get_params) is None:
                weights[key] = leaf.join(leaf.each(computed, leaf.opened(cell)))
            else:  # It picks an array as it is.
                weights[key] = get_params(cell)
        return weights
