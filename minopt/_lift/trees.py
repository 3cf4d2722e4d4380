"""The trees that a wrapper's or a whole-tree rule's functions see."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._base.arrays import shape_ends_with
from .._base.checks import describe
from .._base.types import Buffers
from .._recipes.arguments import MakerArguments
from .._recipes.kinds import Hyperparam, LeafOption, WithContext
from .._recipes.recipe import Recipe
from .._recipes.stage import StageContext


@dataclasses.dataclass
class TreeView:
    """Converts between buffers and the trees that a maker's functions see.

    Elementwise functions see the dict of buffers itself. All others see the user's tree,
    with None for the leaves that are not theirs, so no reduction meets a shared buffer.
    """

    context: StageContext
    keys: list[str]
    elementwise: bool
    # The gradients as they came, and as the functions see them.
    passed: tuple[Buffers, Buffers] = ({}, {})
    absent: tuple[str, ...] = ()  # Frozen buffers with no gradient, which are not shown.

    def to_tree(self, buffers: Buffers) -> Any:
        return buffers if self.elementwise else self.context.layout.tree(buffers)

    def to_buffers(self, tree: Any, what: str) -> Buffers:
        layout = self.context.layout
        if self.elementwise:
            if not isinstance(tree, dict) or not tree.keys() <= set(self.keys):
                raise TypeError(f"{what} must be a tree like the gradients, got {describe(tree)}")
            for key, value in tree.items():
                shapes = layout.shapes(key)
                flat = (sum(layout.sizes(key)),)
                _check_ending(f"{what} of {key}", value, shapes[0] if len(shapes) == 1 else flat)
            return tree
        try:
            values = layout.tree_def.flatten_up_to(tree)
        except ValueError as error:
            raise TypeError(f"{what} must be a tree like the gradients: {error}") from None
        for path, leaf, value in zip(layout.paths, layout.leaves, values, strict=True):
            _check_ending(f"{what} of {path}", value, leaf.shape)
        return layout.join(values)

    def call_maker(self, template: Recipe, /, **wrapped: Any) -> Any:
        """Returns the maker's functions. An argument that may differ between leaves is a tree.

        `wrapped` holds a wrapper's `Inner`, under the name of its argument.
        """
        arguments, layout = MakerArguments(template, self.context), self.context.layout
        merged = arguments.combined_with(arguments.for_tree(self.keys))
        if self.elementwise:
            own: dict[Any, Any] = {key: arguments.for_buffer(key) for key in self.keys}
        else:
            own = {n: arguments.for_leaf(n) for key in self.keys for n in layout.leaf_indices[key]}
        own = {place: arguments.combined_with(x) if x else merged for place, x in own.items()}
        for name, kind in template.maker.kinds.items():
            varies = isinstance(kind, Hyperparam) and kind.varies_by != "step"
            if isinstance(kind, WithContext):
                merged = merged | {name: (merged[name], self.context)}
            elif (varies or isinstance(kind, LeafOption)) and template.arguments[name] is not None:
                tree = {place: values[name] for place, values in own.items()}
                if not self.elementwise:
                    tree = layout.tree_def.unflatten(map(tree.get, range(len(layout.leaves))))
                merged = merged | {name: tree}
        return arguments.call_maker(merged | wrapped)


def _check_ending(what: str, value: Any, shape: tuple[int, ...]) -> None:
    for x in jax.tree.leaves(value):
        if not shape_ends_with(x, shape):
            raise TypeError(
                f"{what} has shape {jnp.shape(x)}, which does not end in the parameter's "
                f"{shape}. Keep anything else in a counter"
            )
