"""Opting out of shared buffers."""

from collections.abc import Hashable

from .._base.types import Buffers, Params
from .._lift.makers import OneTriple, stage_maker
from .._lift.stage import Stage, same_tag_for_all
from .._recipes.stage import StageContext
from .._state.node import Node


class _Unfused(Stage):
    """Changes only the layout, so it has no node of its own."""

    def init(self, context: StageContext, params: Buffers) -> Node:
        return self.inner.init(context, params)

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        return self.inner.update(context, grads, node)

    def params(self, context: StageContext, node: Node) -> Buffers:
        return self.inner.params(context, node)

    def sharing_tags(self, params: Params) -> list[Hashable]:
        return same_tag_for_all(None, params)


@stage_maker(_Unfused, has_node=False)
def unfused(opt: OneTriple) -> None:
    """The optimizer `opt`, with an `opt_init` that gives each leaf buffers of its own.

    >>> state = minopt.unfused(minopt.sgd(0.1)).init_fn([1.0, 2.0])
    >>> len(jax.tree.leaves(state))
    2
    """
