"""Lifts a rule on one matrix to stacks, kernels and meshes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import (
    as_strongly_typed,
    compute_dtype,
    is_explicitly_sharded,
    known_sharding,
    match_dtypes,
    widen_tree,
    with_sharding,
)
from .._base.axes import as_letters, from_matrices, matrices_shape, to_matrices
from .._base.matrices import map_matrices
from .._base.paths import python_values_per_leaf
from .._base.types import Array, Buffers, Params, Slots
from .._recipes.arguments import MakerArguments
from .._recipes.kinds import LeafOption, StaticValues
from .._recipes.stage import Stage, StageContext
from .._recipes.template import HyperparamPlaceholder, SeedPlaceholder
from .._state.array_states import check_structure, find_form
from .._state.node import Node
from .._state.roles import Roles
from .explicit import run_automatically_if_sharded, run_with_automatic_axes, spec_of
from .groups import grouped_stage
from .makers import OneTriple, stage_maker, with_name_and_roles
from .rule import ArrayRule, note_leaf_on_error, static_and_traced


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
    name, on_arrays = rule.maker.name, rule.built.array_rule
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
        lifted = with_name_and_roles(
            rule, MatrixRule(**_fields(on_arrays), letters=letters).stage()
        )
    stages = {"": lifted} if otherwise is None else {"rule": lifted, "otherwise": otherwise.built}

    def labels(params: Params) -> list[str]:
        others = "" if otherwise is None else "otherwise"
        return [next(iter(stages)) if own else others for own in letters(params)]

    mismatch = "per_matrix was given a state made with other axes, or another otherwise="
    stage = grouped_stage(stages, labels, mismatch)

    def init(context: StageContext, params: Buffers) -> Node:
        _check_letters(context, params, letters(context.abstract_params()))
        return stage.init(context, params)

    return stage._replace(init=init)


def _fields(rule: ArrayRule) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}


def _letters(axes: Any, params: Params) -> list[Any]:
    """Each leaf's letters, or None."""
    if axes is None:
        return ["io" if x.ndim == 2 else None for x in jax.tree.leaves(params)]
    return python_values_per_leaf("axes", axes, params)


def _check_letters(context: StageContext, params: Buffers, letters: list[Any]) -> None:
    layout = context.layout
    for n in (n for key in params for n in layout.leaf_indices[key]):
        as_letters(f"axes of {layout.paths[n]}", letters[n], layout.leaves[n].shape, required="o")


class _Leaf:
    """One leaf as a stack of matrices."""

    made: Slots  # The shapes of one matrix's cell.

    def __init__(
        self, context: StageContext, arguments: MakerArguments, key: str, letters: str
    ) -> None:
        self.letters, self.shape = letters, context.layout.leaf(key).shape
        shape, self.depth = matrices_shape(self.shape, letters), letters.count("b")
        self.stack, self.matrix = shape[: self.depth], shape[self.depth :]
        self.stacked = jax.ShapeDtypeStruct(shape, compute_dtype(context.layout.leaf(key).dtype))
        self.own = arguments.for_buffer(key)  # The arguments that differ between leaves.
        for name, value in self.own.items():
            if isinstance(
                arguments.template.arguments[name], SeedPlaceholder
            ):  # No two may be equal.
                numbers = np.arange(math.prod(self.stack), dtype=np.uint32).reshape(self.stack)
                self.own[name] = value + numbers * np.uint32(len(context.layout.leaves))
            elif isinstance(arguments.template.arguments[name], HyperparamPlaceholder):
                x = jnp.asarray(value)
                self.own[name] = self.split(jnp.broadcast_to(x, self.shape)) if x.ndim else x

    def split(self, x: Array) -> Array:
        return to_matrices(x, self.letters)

    def join(self, x: Array) -> Array:
        return from_matrices(x, self.letters, self.shape)

    def by_shape(
        self, like_weights: Callable[..., Any], other: Callable[..., Any], array_state: Any
    ) -> Any:
        """Maps one function over the arrays that have a matrix's shape, and one over the rest."""
        return jax.tree.map(
            lambda one, x: (like_weights if one.shape == self.matrix else other)(x),
            self.made,
            array_state,
        )

    def opened(self, array_state: Slots) -> Slots:
        """A cell from the state, with the stack's axes first in each array."""
        shapes = self.by_shape(lambda _: self.shape, lambda x: self.stack + x.shape, self.made)
        if jax.tree.map(jnp.shape, array_state) != shapes:
            raise TypeError("per_matrix was given a state made with other axes")
        return self.by_shape(self.split, lambda x: x, array_state)

    def stored(self, array_state: Slots) -> Slots:
        return self.by_shape(self.join, lambda x: x, array_state)

    def specs(self, of_weights: Any) -> Slots:
        return self.by_shape(lambda _: of_weights, lambda _: jax.P(), self.made)

    def beside(self, weights: Array, array_state: Slots) -> Slots:
        return self.by_shape(
            lambda x: with_sharding(x, known_sharding(weights)), lambda x: x, array_state
        )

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

    def sharing_tags(self, params: Params) -> list[Hashable]:
        pairs = zip(super().sharing_tags(params), self.letters(params), strict=True)
        return [None if letters else tag for tag, letters in pairs]

    def _divided(self, context: StageContext, buffers: Buffers) -> tuple[Buffers, Buffers]:
        """Those that have letters, and the rest."""
        letters, members = self.letters(context.abstract_params()), context.layout.leaf_indices
        mine = {key: x for key, x in buffers.items() if letters[members[key][0]]}
        return mine, {key: x for key, x in buffers.items() if key not in mine}

    def _leaves(
        self, context: StageContext, arguments: MakerArguments, mine: Buffers
    ) -> dict[str, _Leaf]:
        letters, members = self.letters(context.abstract_params()), context.layout.leaf_indices
        leaves = {key: _Leaf(context, arguments, key, letters[members[key][0]]) for key in mine}
        known: dict[Hashable, Slots] = {}  # So that `init` is traced once for all that are alike.
        for key, leaf in leaves.items():
            options = StaticValues({n: x for n, x in leaf.own.items() if not hasattr(x, "dtype")})
            if (kind := (leaf.stacked, leaf.depth, options)) not in known:
                with note_leaf_on_error(self.template, context, key):
                    known[kind] = self._made(arguments, leaf)
            leaf.made = known[kind]
        return leaves

    def _made(self, arguments: MakerArguments, leaf: _Leaf) -> Slots:
        array_states = jax.eval_shape(
            lambda x: self._initial_array_states(arguments, leaf, x), leaf.stacked
        )
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[leaf.depth :], x.dtype), array_states
        )

    def _initial_array_states(
        self, arguments: MakerArguments, leaf: _Leaf, stacked: Array
    ) -> Slots:
        return leaf.each(
            lambda own, x: as_strongly_typed(self._functions(arguments, own)[0](x)), stacked
        )

    def _init_array_states(
        self, context: StageContext, arguments: MakerArguments, params: Buffers
    ) -> Buffers:
        """The slots that have a leaf's shape also get its sharding."""
        mine, rest = self._divided(context, params)
        leaves = self._leaves(context, arguments, mine)
        if any(map(is_explicitly_sharded, mine.values())):
            specs = {key: leaves[key].specs(spec_of(x)) for key, x in mine.items()}
            array_states = run_with_automatic_axes(self._init_matrices, context, specs, mine)
        else:
            array_states = self._init_matrices(context, mine)
            array_states = {
                key: leaves[key].beside(x, array_states[key]) for key, x in mine.items()
            }
        return params | array_states | super()._init_array_states(context, arguments, rest)

    def _init_matrices(self, context: StageContext, params: Buffers) -> Buffers:
        arguments = MakerArguments(self.template, context)
        return {
            key: leaf.stored(self._initial_array_states(arguments, leaf, leaf.split(params[key])))
            for key, leaf in self._leaves(context, arguments, params).items()
        }

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        self._check_node(context, node)
        mine, rest = self._divided(context, array_states := node.array_states())
        others = super().update(
            context, {key: grads[key] for key in rest}, node.with_array_states(rest)
        )
        run = functools.partial(self._update_matrices, node)
        mine = run_automatically_if_sharded(
            run, context, {key: grads[key] for key in mine}, mine, deals=True
        )
        return node.with_array_states(array_states | others.array_states() | mine)

    def _update_matrices(
        self, node: Node, context: StageContext, grads: Buffers, array_states: Buffers
    ) -> Buffers:
        arguments = MakerArguments(self.template, context)
        i = (
            context.step if self.template.maker.bare else context.age
        )  # A bare rule reads schedules.

        def update_one(
            array_state: Slots, g: Array, own: dict[str, Any], options: StaticValues
        ) -> Slots:
            g = widen_tree(g)
            update = self._functions(arguments, own | options.values, g, i)[1]
            new = self._finished(i, {"": update(i, g, widen_tree(array_state))})[""]
            return match_dtypes(check_structure(new, array_state), array_state, context.step)

        leaves, works = self._leaves(context, arguments, array_states), {}
        for key, leaf in leaves.items():
            array_state = leaf.opened(self._as_made(node, array_states[key], leaf.made))
            options, own = static_and_traced(arguments, leaf.own)
            works[key] = array_state, leaf.split(grads[key]), own, options
        depths = {key: leaf.depth for key, leaf in leaves.items()}
        new = map_matrices(update_one, works, stack_axes=depths)
        return {key: leaf.stored(new[key]) for key, leaf in leaves.items()}

    def params(self, context: StageContext, node: Node) -> Buffers:
        arguments = MakerArguments(self.template, context)
        mine, rest = self._divided(context, node.array_states())
        weights = super().params(context, node.with_array_states(rest))

        def computed(own: dict[str, Any], array_state: Slots) -> Array:
            return self._functions(arguments, own)[2](array_state)

        for key, leaf in self._leaves(context, arguments, mine).items():
            array_state = self._as_made(node, mine[key], leaf.made)
            get_params = self._functions(arguments, arguments.for_buffer(key))[2]
            if find_form([array_state], get_params) is None:
                weights[key] = leaf.join(leaf.each(computed, leaf.opened(array_state)))
            else:  # It picks an array as it is.
                weights[key] = get_params(array_state)
        return weights
