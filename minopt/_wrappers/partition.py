"""Parameter groups."""

from collections.abc import Hashable
from typing import Annotated, Any

from .._base.paths import python_values_per_leaf
from .._base.types import Buffers, Params
from .._lift.groups import Groups
from .._lift.makers import Triples, stage_maker
from .._lift.stage import Stage, same_tag_for_all
from .._recipes.kinds import LeafOption
from .._recipes.recipe import Recipe
from .._recipes.stage import StageContext
from .._state.node import Node
from .._state.roles import Roles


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

    def _users_labels(self, params: Params) -> list[Any]:
        return python_values_per_leaf("labels", self.template.arguments["labels"], params)

    def labels(self, params: Params) -> list[str]:
        return [self._spellings.get(label, "") for label in self._users_labels(params)]

    def start(self, context: StageContext, params: Buffers) -> Node:
        layout, labels = context.layout, self._users_labels(context.abstract_params())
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

    def sharing_tags(self, params: Params) -> list[Hashable]:
        return same_tag_for_all(True, params)


@stage_maker(_Frozen, roles=Roles(sparse=True))
def frozen() -> None:
    """Leaves its parameters as they are, bit for bit, and keeps no moments for them.

    >>> opt_init, opt_update, get_params = minopt.frozen()
    >>> print(get_params(opt_update(0, 1.0, opt_init(3.0))))
    3.0
    """
