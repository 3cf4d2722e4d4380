"""What a stage may know besides its own buffers and node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._arguments.kinds import LeafOption
from .._arguments.recipe import Recipe
from .._numerics.paths import python_values_per_leaf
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
    step: Step = None  # The time that schedules have read, which wrappers get as `i`.
    # The rule's count. On the way to a rule, it is None unless a wrapper has passed another `i`.
    update_count: Step = None
    call_count: Step = None  # A number that is new at each of this stage's updates, to draw noise.
    gradients: Any = None  # Their buffers before any wrapper changed them. None outside an update.
    given: Mapping[str, Any] = {}  # The keywords of `opt_update`.
    rows: Mapping[str, RowSelection] = {}  # By the key of each buffer that has a sparse gradient.
    # Inside `shard_map`, the mesh axes along which each buffer's weights differ.
    shard_axes: Mapping[str, frozenset[Any]] = {}
    # Each leaf's entry of every mask or other option in the optimizer, by the option's `id`.
    options: Mapping[int, list[Any]] = {}
    keeps_old_weights: bool = False  # Whether the caller needs them afterwards, as optax does.
    # If set, a wrapper calls `update_inner(stage, context, grads, node)` to update the stage in it.
    update_inner: Callable[..., Any] | None = None

    def with_options(self, template: Recipe) -> "StageContext":
        """Returns the context with the options of this nest, which are worked out only once."""
        options = {id(value): (name, value) for name, _, value in leaf_options(template)}
        if not options:
            return self
        entries = python_values_per_leaf(list(options.values()), self.abstract_params())
        return self._replace(options=dict(zip(options, entries, strict=True)))

    def per_leaf(self, option: Any) -> list[Any]:
        """Returns each leaf's entry of an argument such as a mask."""
        return [None] * len(self.layout.leaves) if option is None else self.options[id(option)]

    def shape_of(self, n: int) -> tuple[int, ...]:
        """Returns the full shape of the `n`th leaf, even if the layout has only some rows."""
        selection = self.rows.get(self.layout.paths[n])
        return selection.table.shape if selection else self.layout.leaves[n].shape

    def abstract_params(self) -> Params:
        """Returns the user's parameter pytree with a `ShapeDtypeStruct` for each leaf."""
        layout = self.layout
        shapes = map(self.shape_of, range(len(layout.leaves)))
        pairs = zip(layout.paths, layout.leaves, strict=True)
        dtypes = (leaf.dtype or self.fixed_weights[path].dtype for path, leaf in pairs)
        return layout.tree_def.unflatten(map(jax.ShapeDtypeStruct, shapes, dtypes))


def leaf_options(template: Recipe) -> Iterator[tuple[str, LeafOption, Any]]:
    """Yields the name, kind and value of each argument in a nest that has a value for each leaf."""
    for part in template.walk():
        for name, kind in part.maker.kinds.items():
            if isinstance(kind, LeafOption) and part.arguments[name] is not None:
                yield name, kind, part.arguments[name]
