"""Opting out of shared buffers."""

from collections.abc import Hashable

from .._numerics.types import Buffers
from .._stages.context import StageContext
from .._stages.stage import Stage
from .._state.node import Node
from .._triple.decorators import OneTriple, stage_maker


class Unfused(Stage):
    """Changes only the layout, so it has no node of its own."""

    def init(self, context: StageContext, params: Buffers) -> Node:
        return self.inner.init(context, params)

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        return self.inner.update(context, grads, node)

    def params(self, context: StageContext, node: Node) -> Buffers:
        return self.inner.params(context, node)

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        return [None] * len(context.layout.leaves)


@stage_maker(Unfused, has_node=False)
def unfused(opt: OneTriple) -> None:
    """The optimizer `opt`, with an `opt_init` that gives each leaf buffers of its own.

    >>> state = minopt.unfused(minopt.sgd(0.1)).init_fn([1.0, 2.0])
    >>> len(jax.tree.leaves(state))
    2
    """
