"""Parameter groups."""

from typing import Annotated, Any

from .._base.paths import python_values_per_leaf
from .._base.types import Buffers, Params
from .._lift.groups import grouped_stage
from .._lift.makers import Triples, stage_maker
from .._recipes.kinds import LeafOption
from .._recipes.stage import Stage, StageContext, same_tag_for_all
from .._state.node import Node
from .._state.roles import Roles


@stage_maker(roles=Roles(sparse=True))
def partition(optimizers: Triples, labels: Annotated[Any, LeafOption()]) -> Stage:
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
    stages = {str(label): inner.built for label, inner in optimizers.items()}
    if len(stages) < len(optimizers) or "" in stages:
        raise ValueError(f"labels must differ as text and not be empty, got {list(optimizers)}")

    # True and 1 are the same dict key, so a label takes the text of the key that it matches.
    spellings = {label: str(label) for label in optimizers}

    def labels_of(params: Params) -> list[str]:
        return [
            spellings.get(label, "") for label in python_values_per_leaf("labels", labels, params)
        ]

    stage = grouped_stage(stages, labels_of, "partition was given a state made with other labels")

    def check_labels(context: StageContext, buffers: Buffers) -> None:
        """Raises if a leaf that reaches this partition has a label with no optimizer."""
        leaf_labels = python_values_per_leaf("labels", labels, context.abstract_params())
        layout = context.layout
        for n in (n for key in buffers for n in layout.leaf_indices[key]):
            if leaf_labels[n] not in optimizers:
                raise ValueError(
                    f"{layout.names[n]} has the label {leaf_labels[n]!r}, but there are "
                    f"optimizers only for {list(optimizers)}"
                )

    def init(context: StageContext, params: Buffers) -> Node:
        check_labels(context, params)
        return stage.init(context, params)

    def update(context: StageContext, grads: Buffers, node: Node) -> Node:
        layout, new = context.layout, stage.update(context, grads, node)
        floats = {key for key in layout.leaf_indices if layout.first_leaf(key).dtype}
        if floats and floats <= grads.keys() & context.fixed_weights.keys():
            raise ValueError(
                "the labels of this partition freeze every leaf, so nothing would be trained: "
                "check them for a typing mistake. If that is meant, write frozen() in its place"
            )
        return new

    return stage._replace(init=init, update=update)


@stage_maker(roles=Roles(sparse=True))
def frozen() -> Stage:
    """Leaves its parameters as they are, bit for bit, and keeps no moments for them.

    >>> opt_init, opt_update, get_params = minopt.frozen()
    >>> print(get_params(opt_update(0, 1.0, opt_init(3.0))))
    3.0
    """

    def update(context: StageContext, grads: Buffers, node: Node) -> Node:
        return node

    return Stage(
        lambda context, params: Node(),
        update,
        lambda context, node: {},
        same_tag_for_all(True),
        False,
    )
