"""Builds a stage that gives each leaf to one of several, for `partition` and `per_matrix`."""

import functools
from collections.abc import Callable, Hashable

import jax

from .._base.arrays import widen_tree
from .._base.types import Buffers, Params
from .._recipes.stage import Stage, StageContext
from .._state.node import Node


def _trained_weights(stage: Stage, context: StageContext, params: Buffers) -> Buffers:
    """Runs the stage's `init`, and returns the buffers that it trains, in float32 at least."""
    return stage.params(context, stage.init(context, widen_tree(params)))


def grouped_stage(
    stages: dict[str, Stage], labels_of: Callable[[Params], list[str]], mismatch_message: str
) -> Stage:
    """Returns a stage that runs, on each leaf, the one of `stages` that the leaf's label names.

    Args:
        labels_of: gives a label for each leaf, from the parameters' shapes and dtypes.
        mismatch_message: the error for a state in which the leaves were grouped otherwise.
    """

    def split_by_label(context: StageContext, buffers: Buffers) -> dict[str, Buffers]:
        labels = labels_of(context.abstract_params())
        groups: dict[str, Buffers] = {label: {} for label in stages}
        for key, buffer in buffers.items():
            label, *other_labels = {labels[n] for n in context.layout.leaf_indices[key]}
            if other_labels or label not in stages:
                raise TypeError(mismatch_message)
            groups[label][key] = buffer
        return groups

    def init(context: StageContext, params: Buffers) -> Node:
        groups = split_by_label(context, params)
        return Node().with_children({k: stages[k].init(context, x) for k, x in groups.items()})

    def update(context: StageContext, grads: Buffers, node: Node) -> Node:
        groups, children = split_by_label(context, grads), {}
        for label, stage in stages.items():
            group, child = groups[label], node.children[label]
            trained = stage.params(context, child).keys()
            # The state must train only leaves of this group. Any that it does not train must be
            # among the fixed weights, and be one that this stage freezes.
            untrained = {key: context.fixed_weights.get(key) for key in group if key not in trained}
            would_train = functools.partial(_trained_weights, stage, context)
            misplaced = trained - group.keys() or untrained.keys() - context.fixed_weights.keys()
            if misplaced or (untrained and jax.eval_shape(would_train, untrained)):
                raise TypeError(mismatch_message)
            children[label] = stage.update(context, group, child)
        return node.with_children(children)

    def params(context: StageContext, node: Node) -> Buffers:
        if node.children.keys() != stages.keys():
            raise TypeError(
                f"{mismatch_message}: its groups are {list(node.children)}, not {list(stages)}"
            )
        groups = [stage.params(context, node.children[label]) for label, stage in stages.items()]
        return {key: x for group in groups for key, x in group.items()}

    def sharing_tags(params: Params) -> list[Hashable]:
        """Lets leaves share a buffer only if they have one label, and its stage allows it."""
        inner_tags = {label: stage.sharing_tags(params) for label, stage in stages.items()}
        return [
            (label, inner_tags[label][n]) if label in stages and inner_tags[label][n] else None
            for n, label in enumerate(labels_of(params))
        ]

    needs_gradients = any(stage.needs_gradients for stage in stages.values())
    return Stage(init, update, params, sharing_tags, needs_gradients)
