"""Parameter groups."""

import functools
from collections.abc import Hashable
from typing import Annotated, Any

import jax

from .._base.arrays import widen_all
from .._base.paths import static_entries
from .._base.types import Buffers, Params
from .._lift.makers import Triples, stage_maker
from .._recipes.kinds import LeafOption
from .._recipes.stage import Scope, Stage, all_tagged
from .._state.node import Node
from .._state.roles import Roles


def _moved(stage: Stage, scope: Scope, params: Buffers) -> Buffers:
    return stage.params(scope, stage.init(scope, widen_all(params)))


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

    def labels_of(params: Params) -> list[Any]:
        # True and 1 are one key, so a label is spelled as its key is.
        keys = {label: label for label in optimizers}
        return [keys.get(label, label) for label in static_entries("labels", labels, params)]

    def divide(scope: Scope, buffers: Buffers) -> dict[str, Buffers]:
        found, layout = labels_of(scope.abstract_params()), scope.layout
        groups: dict[str, Buffers] = {label: {} for label in stages}
        for key, buffer in buffers.items():
            for n in layout.members[key]:
                if found[n] not in optimizers:
                    raise ValueError(
                        f"{layout.paths[n]} has the label {found[n]!r}, but there are "
                        f"optimizers only for {list(optimizers)}"
                    )
            label, *others = {str(found[n]) for n in layout.members[key]}
            if others:
                raise TypeError("partition was given a state made with other labels")
            groups[label][key] = buffer
        return groups

    def init(scope: Scope, params: Buffers) -> Node:
        return Node({k: stages[k].init(scope, part) for k, part in divide(scope, params).items()})

    def update(scope: Scope, grads: Buffers, node: Node) -> Node:
        groups, inner = divide(scope, grads), {}
        for label, stage in stages.items():
            mine, held = groups[label], stage.params(scope, node.inner[label]).keys()
            # The state moves the leaves that a fresh one would, so none was frozen in it.
            idle = {key: scope.fixed.get(key) for key in mine if key not in held}
            unknown = held - mine.keys() or idle.keys() - scope.fixed.keys()
            if unknown or (idle and jax.eval_shape(functools.partial(_moved, stage, scope), idle)):
                raise TypeError("partition was given a state made with other labels")
            inner[label] = stage.update(scope, groups[label], node.inner[label])
        return node.put(inner)

    def params(scope: Scope, node: Node) -> Buffers:
        if node.inner.keys() != stages.keys():
            raise TypeError(
                f"partition has the groups {list(stages)}, but its state {list(node.inner)}"
            )
        groups = [stage.params(scope, node.inner[label]) for label, stage in stages.items()]
        return {key: x for group in groups for key, x in group.items()}

    def tags(params: Params) -> list[Hashable]:
        inner = {label: stage.tags(params) for label, stage in stages.items()}
        found = [str(label) for label in labels_of(params)]
        own = [inner[label][n] if label in inner else None for n, label in enumerate(found)]
        return [tag and (label, tag) for label, tag in zip(found, own, strict=True)]

    return Stage(init, update, params, tags, any(s.needs_gradients for s in stages.values()))


@stage_maker(roles=Roles(sparse=True))
def frozen() -> Stage:
    """Leaves its parameters as they are, bit for bit, and keeps no moments for them.

    >>> opt_init, opt_update, get_params = minopt.frozen()
    >>> print(get_params(opt_update(0, 1.0, opt_init(3.0))))
    3.0
    """

    def update(scope: Scope, grads: Buffers, node: Node) -> Node:
        return node

    return Stage(
        lambda scope, params: Node(), update, lambda scope, node: {}, all_tagged(True), False
    )
