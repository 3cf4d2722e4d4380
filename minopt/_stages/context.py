"""What a stage may know besides its own buffers and node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._numerics.types import Buffers, Params, Step
from .._state.layout import Layout


class RowSelection(NamedTuple):
    """The rows of a buffer that a `rows(...)` gradient names.

    If the buffer is a single leaf, a stage sees only those rows, sorted by id and then padded. A
    shared buffer is small, so a stage sees all of it, and `ids` and `table` are None.
    """

    path: str  # The path of the leaf, for errors.
    # False for padding and for rows that were not named. It broadcasts against what the stage sees.
    is_named: Any
    ids: Any = None  # The index in the leaf of each row that the stage sees.
    table: Any = None  # The leaf's weights, with all their rows.


class StageContext(NamedTuple):
    """The layout, the inputs and the counts that go with one call of a stage."""

    layout: Layout
    fixed_weights: Buffers  # The weights that no rule moves: integers, keys and frozen leaves.
    inputs: Sequence[Any]  # What the template's `InputPlaceholder`s stand for at this step.
    adjustables: dict[str, Any]  # The current value of each adjustable, by name.
    step: Step = None  # The time that schedules read.
    # The rule's count. On the way to a rule, it is None unless a wrapper has passed another `i`.
    update_count: Step = None
    call_count: Step = None  # A number that is new at each of this stage's updates, to draw noise.
    gradients: Any = None  # Their buffers before any wrapper changed them. None outside an update.
    given: Mapping[str, Any] = {}  # The keywords of `opt_update`.
    rows: Mapping[str, RowSelection] = {}  # By the key of each buffer that has a sparse gradient.
    # Inside `shard_map`, the mesh axes along which each buffer's weights differ.
    shard_axes: Mapping[str, frozenset[Any]] = {}

    def shape_of(self, n: int) -> tuple[int, ...]:
        """Returns the full shape of the `n`th leaf, even if the layout has only some rows."""
        selection = self.rows.get(self.layout.paths[n])
        return selection.table.shape if selection else self.layout.leaves[n].shape

    def abstract_params(self) -> Params:
        """Returns the user's parameter pytree with a `ShapeDtypeStruct` for each leaf."""
        layout = self.layout
        return layout.tree_def.unflatten(
            jax.ShapeDtypeStruct(
                self.shape_of(n), leaf.dtype or self.fixed_weights[layout.paths[n]].dtype
            )
            for n, leaf in enumerate(layout.leaves)
        )
