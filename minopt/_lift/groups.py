"""A stage that gives each leaf to one of several stages. `partition` and `per_matrix` use it."""

import functools
from collections.abc import Callable, Hashable

import jax

from .._base.arrays import widen_all
from .._base.types import Buffers, Params
from .._recipes.stage import Scope, Stage
from .._state.node import Node


def _trained_weights(stage: Stage, scope: Scope, params: Buffers) -> Buffers:
    """Returns those of `params` that a fresh state of this stage would train."""
    return stage.params(scope, stage.init(scope, widen_all(params)))


def grouped_stage(
    stages: dict[str, Stage], labels_of: Callable[[Params], list[str]], mismatch_message: str
) -> Stage:
    """Returns a stage that runs, on each leaf, the one of `stages` that the leaf's label names.

    Args:
        labels_of: gives a label for each leaf, from the parameters' shapes and dtypes.
        mismatch_message: the error for a state in which the leaves were grouped otherwise.
    """

    def by_group(scope: Scope, buffers: Buffers) -> dict[str, Buffers]:
        labels = labels_of(scope.abstract_params())
        groups: dict[str, Buffers] = {label: {} for label in stages}
        for key, buffer in buffers.items():
            label, *other_labels = {labels[n] for n in scope.layout.members[key]}
            if other_labels or label not in stages:
                raise TypeError(mismatch_message)
            groups[label][key] = buffer
        return groups

    def init(scope: Scope, params: Buffers) -> Node:
        groups = by_group(scope, params)
        return Node().with_children({k: stages[k].init(scope, x) for k, x in groups.items()})

    def update(scope: Scope, grads: Buffers, node: Node) -> Node:
        groups, children = by_group(scope, grads), {}
        for label, stage in stages.items():
            group, child = groups[label], node.children[label]
            trained = stage.params(scope, child).keys()
            # A leaf of this group that the state does not train must be one that is frozen.
            untrained = {key: scope.fixed.get(key) for key in group if key not in trained}
            should_train = functools.partial(_trained_weights, stage, scope)
            unknown = trained - group.keys() or untrained.keys() - scope.fixed.keys()
            if unknown or (untrained and jax.eval_shape(should_train, untrained)):
                raise TypeError(mismatch_message)
            children[label] = stage.update(scope, group, child)
        return node.with_children(children)

    def params(scope: Scope, node: Node) -> Buffers:
        if node.children.keys() != stages.keys():
            raise TypeError(
                f"{mismatch_message}: its groups are {list(node.children)}, not {list(stages)}"
            )
        groups = [stage.params(scope, node.children[label]) for label, stage in stages.items()]
        return {key: x for group in groups for key, x in group.items()}

    def tags(params: Params) -> list[Hashable]:
        inner_tags = {label: stage.tags(params) for label, stage in stages.items()}
        return [
            (label, inner_tags[label][n]) if label in stages and inner_tags[label][n] else None
            for n, label in enumerate(labels_of(params))
        ]

    return Stage(init, update, params, tags, any(s.needs_gradients for s in stages.values()))
