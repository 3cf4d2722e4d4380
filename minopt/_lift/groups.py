"""The stage that gives each leaf to one of several, for `partition` and `per_matrix`."""

import functools
from collections.abc import Hashable

import jax

from .._base.arrays import widen_tree
from .._base.types import Buffers, Params
from .._recipes.stage import StageContext
from .._state.node import Node
from .stage import Stage


def _trained_weights(stage: Stage, context: StageContext, params: Buffers) -> Buffers:
    """Runs the stage's `init`, and returns the buffers that it trains, in float32 at least."""
    return stage.params(context, stage.init(context, widen_tree(params)))


class Groups(Stage):
    """Runs, on each leaf, the one of `stages` that the leaf's label names."""

    stages: dict[str, Stage]
    mismatch: str  # The error for a state in which the leaves were grouped otherwise.

    def labels(self, params: Params) -> list[str]:
        """Returns a label for each leaf, from the parameters' shapes and dtypes."""
        raise NotImplementedError

    def _split_by_label(self, context: StageContext, buffers: Buffers) -> dict[str, Buffers]:
        labels = self.labels(context.abstract_params())
        groups: dict[str, Buffers] = {label: {} for label in self.stages}
        for key, buffer in buffers.items():
            label, *other_labels = {labels[n] for n in context.layout.leaf_indices[key]}
            if other_labels or label not in self.stages:
                raise TypeError(self.mismatch)
            groups[label][key] = buffer
        return groups

    def start(self, context: StageContext, params: Buffers) -> Node:
        groups = self._split_by_label(context, params)
        return Node().with_children({k: self.stages[k].init(context, x) for k, x in groups.items()})

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        groups, children = self._split_by_label(context, grads), {}
        for label, stage in self.stages.items():
            group, child = groups[label], node.children[label]
            trained = stage.params(context, child).keys()
            # The state must train only leaves of this group. Any that it does not train must be
            # among the fixed weights, and be one that this stage freezes.
            untrained = {key: context.fixed_weights.get(key) for key in group if key not in trained}
            would_train = functools.partial(_trained_weights, stage, context)
            misplaced = trained - group.keys() or untrained.keys() - context.fixed_weights.keys()
            if misplaced or (untrained and jax.eval_shape(would_train, untrained)):
                raise TypeError(self.mismatch)
            children[label] = stage.update(context, group, child)
        return node.with_children(children)

    def weights(self, context: StageContext, node: Node) -> Buffers:
        if node.children.keys() != self.stages.keys():
            raise TypeError(
                f"{self.mismatch}: its groups are {list(node.children)}, not {list(self.stages)}"
            )
        groups = [
            stage.params(context, node.children[label]) for label, stage in self.stages.items()
        ]
        return {key: x for group in groups for key, x in group.items()}

    def sharing_tags(self, params: Params) -> list[Hashable]:
        """Lets leaves share a buffer only if they have one label, and its stage allows it."""
        inner_tags = {label: stage.sharing_tags(params) for label, stage in self.stages.items()}
        return [
            (label, inner_tags[label][n]) if label in self.stages and inner_tags[label][n] else None
            for n, label in enumerate(self.labels(params))
        ]
