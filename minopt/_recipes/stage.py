"""The protocol that wrappers compose: an optimizer on buffers, below the pytree boundary."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._base.types import Buffers, Params, Step
from .._state.layout import Layout
from .._state.node import Node


class RowSelection(NamedTuple):
    """The rows of a buffer that a gradient names. A stage sees only those, in their order."""

    path: str
    is_named: Any  # False for padding. It broadcasts against what the stage sees.
    ids: Any = None  # None for a shared buffer, which is small, and is seen whole.
    table: Any = None  # All the weights.


class StageContext(NamedTuple):
    """What a stage may know besides its own buffers."""

    layout: Layout
    fixed_weights: Buffers  # The weights that no rule moves: integers, keys, frozen leaves.
    inputs: Sequence[Any]  # What the template's placeholders stand for at this step.
    adjustable: dict[str, Any]
    step: Step = None  # What schedules read.
    age: Step = None  # What bias correction reads: less than `step` after a restart.
    gradients: Any = None  # As the user gave them, before any wrapper. Only an update has them.
    given: Mapping[str, Any] = {}  # The update's keywords.
    rows: Mapping[str, RowSelection] = {}
    # Inside `shard_map`, the mesh axes along which each buffer's weights differ.
    shard_axes: Mapping[str, frozenset[Any]] = {}

    def shape_of(self, n: int) -> tuple[int, ...]:
        """A leaf's true shape, though the layout may have only some of its rows."""
        selection = self.rows.get(self.layout.paths[n])
        return selection.table.shape if selection else self.layout.leaves[n].shape

    def abstract_params(self) -> Params:
        """The shapes and dtypes of the user's parameter tree."""
        layout = self.layout
        return layout.tree_def.unflatten(
            jax.ShapeDtypeStruct(
                self.shape_of(n), leaf.dtype or self.fixed_weights[layout.paths[n]].dtype
            )
            for n, leaf in enumerate(layout.leaves)
        )


class Stage(NamedTuple):
    """`init` and `update` get every float buffer. Weights are float32 at least.

    A gradient is widened only where it is used: a branch would store the wide copy. That of a
    frozen buffer may be None.
    """

    init: Callable[[StageContext, Buffers], Node]
    update: Callable[[StageContext, Buffers, Node], Node]
    params: Callable[[StageContext, Node], Buffers]  # The weights that this stage moves.
    sharing_tags: Callable[[Params], list[Hashable]]  # Leaves share only if equal and not None.
    needs_gradients: bool = True
    array_rule: Any = None  # The rule on one array that it lifts, if it does.


def same_tag_for_all(tag: Hashable) -> Callable[[Params], list[Hashable]]:
    return lambda params: [tag] * len(jax.tree.leaves(params))
