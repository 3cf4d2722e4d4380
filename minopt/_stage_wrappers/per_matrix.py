"""`per_matrix`, which lifts a rule on one matrix to stacked layers, kernels and meshes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Annotated, Any

import jax

from .._arguments.kinds import LeafOption, StaticValues
from .._arguments.recipe import Recipe
from .._matrices.axes import BY_RANK, as_axis_letters
from .._matrices.mapping import map_matrices
from .._numerics.arrays import as_strongly_typed, is_explicitly_sharded, widen_tree
from .._numerics.types import Array, Buffers, Slots
from .._stages import meshes
from .._stages.array_rule import ArrayRule, i_of_rule, note_leaf_on_error, static_and_traced
from .._stages.context import StageContext
from .._stages.maker_arguments import MakerArguments
from .._stages.stage import stored_like
from .._state.array_states import find_form
from .._state.node import Node
from .._state.roles import Roles
from .._triple.decorators import OneTriple, stage_maker
from .partition import Groups
from .stacked_leaf import StackedLeaf


class _PerMatrix(Groups):
    """Gives the leaves that have letters to a `MatrixRule`, and the others to `otherwise`."""

    mismatch = "per_matrix was given a state made with other axes, or another otherwise="

    def __init__(self, template: Recipe) -> None:
        super().__init__(template)
        rule, otherwise = template.arguments["rule"], template.arguments["otherwise"]
        name, lifted = rule.maker.name, rule.built
        if rule.inner:
            raise TypeError(
                f"per_matrix cannot lift the wrapper {name}, and {name}(per_matrix(...)) would see "
                "a stack as one array, with one norm. Write that only if it makes no difference. "
                "To keep the matrices apart, a wrapper there takes `axes: kit.Axes` and calls "
                "kit.ops.to_matrices: see docs/guide/custom.md#a-wrapper-that-works-on-each-matrix"
            )
        if not isinstance(lifted, ArrayRule):
            raise TypeError(
                f"per_matrix cannot lift {name}, which works on the whole tree: give it a rule on "
                f"one array, and give {name} its leaves with otherwise="
            )
        if template.axes is None:
            raise TypeError('per_matrix needs axes: "*" makes a matrix of each leaf that has two')
        if rule.axes not in (None, BY_RANK):
            raise TypeError(f"per_matrix gives {name} one matrix at a time, so it takes no axes")
        self._letters = functools.partial(_letters_per_leaf, template.axes)
        if lifted.elementwise is not True:  # To an elementwise rule, matrices make no difference.
            lifted = MatrixRule(**vars(lifted), letters=self._letters)
        self.stages = {"rule": lifted, "otherwise": otherwise.built} if otherwise else {"": lifted}

    def labels(self, context: StageContext) -> list[str]:
        lettered, plain = ("", "") if "" in self.stages else ("rule", "otherwise")
        return [lettered if letters else plain for letters in self._letters(context)]

    def start(self, context: StageContext, params: Buffers) -> Node:
        layout, letters = context.layout, self._letters(context)
        for n in (n for key in params for n in layout.leaf_indices[key]):
            name, shape = f"axes of {layout.names[n]}", layout.leaves[n].shape
            as_axis_letters(name, letters[n], shape, required="o")
        return super().start(context, params)


@stage_maker(_PerMatrix, roles=Roles(sparse=True))
def per_matrix(
    rule: OneTriple, axes: Annotated[Any, LeafOption(is_axes=True)], otherwise: OneTriple = None
) -> None:
    """Runs `rule`, any rule on one array, on each matrix that `axes` names.

    On a mesh, each device gets whole matrices of its own. A slot with a matrix's shape is kept
    in its leaf's shape, and any other begins with the leaf's `b` axes. A leaf whose first letter
    is `b` may have a `rows` gradient, which names some of its matrices.

    Wrappers go outside, where they see a stack as one array. To work on each matrix, a wrapper
    takes the letters too, as an argument of the kind `kit.Axes`.

    Args:
        axes: as in `muon`. A leaf with no `i` is a stack of vectors: `"bo"`.
        otherwise: the triple for leaves that have None. By default `rule` gets them as they are.

    >>> opt = minopt.per_matrix(minopt.lamb(0.1), "bo")  # A trust ratio for each row.
    >>> x = jnp.array([[1.0], [10.0]])
    >>> print(*opt.params_fn(opt.update_fn(0, x, opt.init_fn(x))))
    [0.9] [9.]
    """


def _letters_per_leaf(axes: Any, context: StageContext) -> list[Any]:
    """Returns each leaf's letters, or None. For `BY_RANK`, a leaf of two axes is a matrix."""
    pairs = zip(context.per_leaf(axes), context.layout.leaves, strict=True)
    return [
        ("io" if len(x.shape) == 2 else None) if entry == BY_RANK else entry for entry, x in pairs
    ]


@dataclasses.dataclass(eq=False, kw_only=True)
class MatrixRule(ArrayRule):
    """A rule on one array, applied to each matrix of the leaves that have letters.

    The other leaves are passed to the rule as they are, by the base class.
    """

    letters: Callable[[StageContext], list[Any]]
    takes_rows = True  # `_check_node` refuses those that it cannot take.

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        """Returns the rule's own tags, except that a leaf with letters never shares a buffer."""
        pairs = zip(super().sharing_tags(context), self.letters(context), strict=True)
        return [None if letters else tag for tag, letters in pairs]

    def _letters_by_key(self, context: StageContext) -> dict[str, Any]:
        """Returns the letters of each buffer's first leaf, or None."""
        letters = self.letters(context)
        return {key: letters[indices[0]] for key, indices in context.layout.leaf_indices.items()}

    def _lettered_and_rest(
        self, context: StageContext, buffers: Buffers
    ) -> tuple[Buffers, Buffers]:
        """Returns the buffers whose leaf has letters, and all the others."""
        letters = self._letters_by_key(context)
        lettered = {key: x for key, x in buffers.items() if letters[key]}
        return lettered, {key: x for key, x in buffers.items() if key not in lettered}

    def _stacked_leaves(
        self, context: StageContext, arguments: MakerArguments, lettered: Buffers
    ) -> dict[str, StackedLeaf]:
        """Returns a `StackedLeaf` for each buffer. The rule's `init` is traced once a shape."""
        letters = self._letters_by_key(context)
        leaves = {key: StackedLeaf(context, arguments, key, letters[key]) for key in lettered}
        matrix_states: dict[Hashable, Slots] = {}
        for key, leaf in leaves.items():
            options, _ = static_and_traced(arguments, leaf.arguments)
            if (signature := (leaf.abstract_stack, leaf.stack_shape, options)) not in matrix_states:
                with note_leaf_on_error(self.template, context, key):
                    matrix_states[signature] = self._abstract_matrix_state(arguments, leaf)
            leaf.matrix_state = matrix_states[signature]
        return leaves

    def _abstract_matrix_state(self, arguments: MakerArguments, leaf: StackedLeaf) -> Slots:
        """Returns the shapes and dtypes of the state that `init` makes for one of the matrices."""
        init = functools.partial(self._init_stack, arguments, leaf)
        stacked, stack_axes = jax.eval_shape(init, leaf.abstract_stack), len(leaf.stack_shape)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[stack_axes:], x.dtype), stacked)

    def _init_stack(self, arguments: MakerArguments, leaf: StackedLeaf, stack: Array) -> Slots:
        """Returns what the rule's `init` makes of each matrix in a stack."""

        def init_matrix(matrix_arguments: dict[str, Any], x: Array) -> Slots:
            return as_strongly_typed(self._functions(arguments, matrix_arguments)[0](x))

        return leaf.vmap_over_stack(init_matrix, stack)

    def _init_lettered(self, context: StageContext, params: Buffers) -> Buffers:
        """Returns the fresh state of each leaf that has letters, in the form that is stored."""
        arguments = MakerArguments(self.template, context)
        states = {}
        for key, leaf in self._stacked_leaves(context, arguments, params).items():
            stacked = self._init_stack(arguments, leaf, leaf.to_stack(params[key]))
            states[key] = leaf.state_from_stack(stacked)
        return states

    def _init_array_states(
        self, context: StageContext, arguments: MakerArguments, params: Buffers
    ) -> Buffers:
        """Returns each buffer's fresh state. Slots of a leaf's shape get that leaf's sharding."""
        lettered, rest = self._lettered_and_rest(context, params)
        leaves = self._stacked_leaves(context, arguments, lettered)
        if any(map(is_explicitly_sharded, lettered.values())):
            specs = {key: leaves[key].state_specs(meshes.spec_of(x)) for key, x in lettered.items()}
            states = meshes.run_with_automatic_axes(self._init_lettered, context, specs, lettered)
        else:
            states = self._init_lettered(context, lettered)
            states = {k: leaves[k].shard_state_like(x, states[k]) for k, x in lettered.items()}
        # Starting from `params` keeps the buffers in their order.
        return params | states | super()._init_array_states(context, arguments, rest)

    def _check_node(self, context: StageContext, node: Node) -> None:
        """Refuses what the base class does, except the rows of a leaf whose first letter is b."""
        letters = self._letters_by_key(context) if context.rows else {}
        for key in context.rows.keys() & node.buffer_keys:
            if letters[key] and letters[key][0] != "b":
                raise TypeError(
                    f"per_matrix cannot take the rows(...) of {context.rows[key].path}, whose axes "
                    f"are {letters[key]!r}: axis 0 must be a b, or else pass a dense gradient"
                )
        other_rows = {key: x for key, x in context.rows.items() if not letters[key]}
        super()._check_node(context._replace(rows=other_rows), node)

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after one update of each matrix, and of each leaf without letters."""
        self._check_node(context, node)
        states = node.array_states()
        lettered, rest = self._lettered_and_rest(context, states)
        rest_node = super().step(context, {k: grads[k] for k in rest}, node.with_array_states(rest))
        run = meshes.on_shards(node, functools.partial(self._update_lettered, node), True)
        lettered = run(context, {key: grads[key] for key in lettered}, lettered)
        return node.with_array_states(states | rest_node.array_states() | lettered)

    def _update_lettered(
        self, node: Node, context: StageContext, grads: Buffers, states: Buffers
    ) -> Buffers:
        """Returns the new state of each leaf with letters. A mesh shares the matrices out."""
        arguments = MakerArguments(self.template, context)
        i = i_of_rule(self.template, context)

        def update_matrix(
            state: Slots, g: Array, traced: dict[str, Any], options: StaticValues
        ) -> Slots:
            g = widen_tree(g)
            update = self._functions(arguments, traced | options.values, g)[1]
            return stored_like(state, self._run_alone(i, update(i, g, widen_tree(state))), context)

        leaves, stacks = self._stacked_leaves(context, arguments, states), {}
        for key, leaf in leaves.items():
            stored = self._in_authors_container(node, states[key], leaf.matrix_state)
            state = leaf.state_to_stack(stored)
            options, traced = static_and_traced(arguments, leaf.arguments)
            stacks[key] = state, leaf.to_stack(grads[key]), traced, options
        stack_axes = {key: len(leaf.stack_shape) for key, leaf in leaves.items()}
        new = map_matrices(update_matrix, stacks, stack_axes=stack_axes)
        return {key: leaf.state_from_stack(new[key]) for key, leaf in leaves.items()}

    def weights(self, context: StageContext, node: Node) -> Buffers:
        """Returns the weights of each buffer, as the rule's `get_params` gives them."""
        arguments = MakerArguments(self.template, context)
        lettered, rest = self._lettered_and_rest(context, node.array_states())
        weights = super().weights(context, node.with_array_states(rest))

        def matrix_weights(matrix_arguments: dict[str, Any], state: Slots) -> Array:
            return self._functions(arguments, matrix_arguments)[2](state)

        for key, leaf in self._stacked_leaves(context, arguments, lettered).items():
            state = self._in_authors_container(node, lettered[key], leaf.matrix_state)
            get_params = self._functions(arguments, arguments.for_buffer(key))[2]
            if find_form([state], get_params) is None:  # It computes the weights from the state.
                stack = leaf.vmap_over_stack(matrix_weights, leaf.state_to_stack(state))
                weights[key] = leaf.from_stack(stack)
            else:  # It picks one array, which is stored in the leaf's shape already.
                weights[key] = get_params(state)
        return weights
