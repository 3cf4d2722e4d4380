"""The protocol that wrappers compose: an optimizer on buffers, below the pytree boundary."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from .._base.types import Buffers, Params, Step
from .._state.layout import Layout
from .._state.node import Node, outline


class Scope(NamedTuple):
    """What a stage may know besides its own buffers."""

    layout: Layout
    fixed: Buffers  # The weights that no rule moves: integers, keys, frozen leaves.
    inputs: Sequence[Any]  # What the template's placeholders stand for at this step.
    adjustable: dict[str, Any]
    step: Step = None  # What schedules read.
    age: Step = None  # What bias correction reads: less than `step` after a restart.
    gradients: Any = None  # As the user gave them, before any wrapper.

    def abstract_params(self) -> Params:
        """The shapes and dtypes of the user's parameter tree."""
        layout = self.layout
        return layout.tree_def.unflatten(
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype or self.fixed[path].dtype)
            for leaf, path in zip(layout.leaves, layout.paths, strict=True)
        )


class Stage(NamedTuple):
    """`init` and `update` get every float buffer. Weights are float32 at least.

    A gradient is widened only where it is used: a branch would store the wide copy.
    """

    init: Callable[[Scope, Buffers], Node]
    update: Callable[[Scope, Buffers, Node], Node]
    params: Callable[[Scope, Node], Buffers]  # The weights that this stage moves.
    tags: Callable[[Params], list[Hashable]]  # Leaves share only if equal and not None.
    needs_gradients: bool = True


def all_tagged(tag: Hashable) -> Callable[[Params], list[Hashable]]:
    return lambda params: [tag] * len(jax.tree.leaves(params))


def signed(kind: str, stage: Stage, wraps: bool) -> Stage:
    """The stage, putting its name on its node and refusing the nodes of others."""

    def mine(node: Node) -> Node:
        # A state packed from plain cells has no name, and is any rule's.
        if node.kind != kind and (node.kind is not None or wraps):
            raise TypeError(f"{kind} was given a state made by {outline(node)}")
        return node

    return stage._replace(
        init=lambda scope, params: stage.init(scope, params).replace(kind=kind),
        update=lambda scope, grads, node: stage.update(scope, grads, mine(node)),
        params=lambda scope, node: stage.params(scope, mine(node)),
    )
