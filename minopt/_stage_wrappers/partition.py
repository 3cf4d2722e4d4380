"""Parameter groups."""

import functools
from collections.abc import Hashable
from typing import Annotated, Any

import jax

from .._arguments.kinds import LeafOption
from .._arguments.recipe import Recipe
from .._numerics.arrays import widen_tree
from .._numerics.types import Buffers
from .._stages.context import StageContext
from .._stages.stage import Stage
from .._state.node import Node
from .._state.roles import Roles
from .._triple.decorators import Triples, stage_maker


def _trained_weights(stage: Stage, context: StageContext, params: Buffers) -> Buffers:
    """Runs the stage's `init`, and returns the buffers that it trains, in float32 at least."""
    return stage.params(context, stage.init(context, widen_tree(params)))


class Groups(Stage):
    """Runs, on each leaf, the one of `stages` that the leaf's label names."""

    stages: dict[str, Stage]
    mismatch: str  # The error for a state in which the leaves were grouped otherwise.

    def labels(self, context: StageContext) -> list[str]:
        """Returns a label for each leaf, from the parameters' shapes and dtypes."""
        raise NotImplementedError

    def _split_by_label(self, context: StageContext, buffers: Buffers) -> dict[str, Buffers]:
        labels = self.labels(context)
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

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        """Lets leaves share a buffer only if they have one label, and its stage allows it."""
        inner_tags = {label: stage.sharing_tags(context) for label, stage in self.stages.items()}
        return [
            (label, inner_tags[label][n]) if label in self.stages and inner_tags[label][n] else None
            for n, label in enumerate(self.labels(context))
        ]


class _Partition(Groups):
    """Groups the leaves by the user's labels."""

    mismatch = "partition was given a state made with other labels"

    def __init__(self, template: Recipe) -> None:
        super().__init__(template)
        optimizers = template.arguments["optimizers"]
        # True and 1 are the same dict key, so a label takes the text of the key that it matches.
        self._spellings = {label: str(label) for label in optimizers}
        self.stages = {str(label): inner.built for label, inner in optimizers.items()}
        if len(self.stages) < len(optimizers) or "" in self.stages:
            raise ValueError(f"labels must differ as text and not be empty, got {list(optimizers)}")

    def _users_labels(self, context: StageContext) -> list[Any]:
        return context.per_leaf(self.template.arguments["labels"])

    def labels(self, context: StageContext) -> list[str]:
        return [self._spellings.get(label, "") for label in self._users_labels(context)]

    def start(self, context: StageContext, params: Buffers) -> Node:
        layout, labels = context.layout, self._users_labels(context)
        for n in (n for key in params for n in layout.leaf_indices[key]):
            if labels[n] not in self._spellings:
                raise ValueError(
                    f"{layout.names[n]} has the label {labels[n]!r}, but there are "
                    f"optimizers only for {list(self._spellings)}"
                )
        return super().start(context, params)

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        layout, new = context.layout, super().step(context, grads, node)
        floats = {key for key in layout.leaf_indices if layout.first_leaf(key).dtype}
        if floats and floats <= grads.keys() & context.fixed_weights.keys():
            raise ValueError(
                "the labels of this partition freeze every leaf, so nothing would be trained: "
                "check them for a typing mistake. If that is meant, write frozen() in its place"
            )
        return new


@stage_maker(_Partition, roles=Roles(sparse=True))
def partition(optimizers: Triples, labels: Annotated[Any, LeafOption()]) -> None:
    """Gives each parameter the one of `optimizers` that its label names.

    `labels` is a tree or a tree prefix of labels, or a function from the parameters to
    one. Such a function may read paths, shapes and dtypes, but not values.

    >>> groups = {"train": minopt.sgd(1.0), "keep": minopt.frozen()}
    >>> opt = minopt.partition(groups, {"body": "keep", "head": "train"})
    >>> params = {"body": [1.0, 2.0], "head": 3.0}
    >>> new = opt.params_fn(opt.update_fn(0, params, opt.init_fn(params)))
    >>> jax.tree.map(float, new)
    {'body': [1.0, 2.0], 'head': 0.0}
    """


class _Frozen(Stage):
    """Trains no weights, so the root of the state keeps them."""

    needs_gradients = False

    def start(self, context: StageContext, params: Buffers) -> Node:
        return Node()

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        return node

    def weights(self, context: StageContext, node: Node) -> Buffers:
        return {}

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        return [True] * len(context.layout.leaves)


@stage_maker(_Frozen, roles=Roles(sparse=True))
def frozen() -> None:
    """Leaves its parameters as they are, bit for bit, and keeps no moments for them.

    >>> opt_init, opt_update, get_params = minopt.frozen()
    >>> print(get_params(opt_update(0, 1.0, opt_init(3.0))))
    3.0
    """
