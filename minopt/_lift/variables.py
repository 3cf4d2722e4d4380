"""Masks, labels, axes and per-leaf values for parameters inside the Variables of Flax NNX.

`nnx.Optimizer` gives a transformation's `init` each array inside a Variable, which adds `.value` to
its path, and gives `update` the arrays alone. An argument that follows the parameters must mean
the same to both. So `to_optax` rewrites those arguments, with `accepting_variables`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from .._base.leaves import is_rows
from .._base.paths import is_function, unboxed
from .._base.types import Params
from .._recipes.kinds import LeafOption, Product
from .._recipes.recipe import Recipe, Wrapped, recipe_of


def _is_variable(value: Any) -> bool:
    """Returns whether this is a Variable of Flax NNX. The boxes of linen reach `update` too."""
    return hasattr(value, "get_metadata")


def has_variables(tree: Any) -> bool:
    """Returns whether any array in this pytree is inside a Variable."""
    return any(map(_is_variable, jax.tree.leaves(tree, is_leaf=_is_variable)))


def _count_distinct_entries(tree: Any) -> int:
    """Returns how many different values a tree of labels, flags or numbers holds."""
    return len(set(map(repr, jax.tree.leaves(tree, is_leaf=lambda entry: entry is None))))


def _call_on_arrays(function: Callable[[Params], Any], may_see_variables: bool, params: Any) -> Any:
    """Returns what a user's function makes of the parameters without their Variables, as in optax.

    A function that was written for Variables fails on those, or tells fewer leaves apart, as
    `path[-2].key == "kernel"` does. If it `may_see_variables`, it then gets them instead. The
    result has no Variables, so it is a prefix of the parameters in either form.
    """
    forms = [unboxed(params, _is_variable)]
    if may_see_variables and has_variables(params):
        forms.append(params)
    results, errors = [], []
    for form in forms:
        try:
            results.append(unboxed(function(form), _is_variable))
        except Exception as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return max(results, key=_count_distinct_entries) if len(results) > 1 else results[0]


def accepting_variables(recipe: Recipe, may_see_variables: bool = True) -> Any:
    """Returns the recipe's triple, with arguments that fit parameters with or without Variables."""

    def rewritten_tree(tree: Any) -> Any:
        if is_function(tree):
            return functools.partial(_call_on_arrays, tree, may_see_variables)
        return unboxed(tree, _is_variable)

    def rewritten(kind: Any, value: Any) -> Any:
        if isinstance(kind, LeafOption):
            return rewritten_tree(value)
        if isinstance(kind, Wrapped) and kind.by_label:
            return {k: accepting_variables(x, may_see_variables) for k, x in value.items()}
        if isinstance(kind, Wrapped) and (inner := recipe_of(value)):
            return accepting_variables(inner, may_see_variables)
        match value._recipe.arguments if isinstance(value, Product) else None:
            case {"tree": tree}:
                return value._recipe.maker.public(rewritten_tree(tree))
            case {"factors": factors}:
                return value._recipe.maker.public(*(rewritten(kind, x) for x in factors))
        return value

    maker = recipe.maker
    if maker.bare:
        return maker.make(dict(recipe.arguments))
    return maker.make({n: rewritten(maker.kind(n, x), x) for n, x in recipe.arguments.items()})


def with_boxes_of(tree_def: PyTreeDef, tree: Any) -> Any:
    """Returns `tree` in the structure `tree_def`, if that only adds boxes. Else it is unchanged."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_rows)
    if structure == tree_def or len(leaves) != tree_def.num_leaves:
        return tree
    boxed = tree_def.unflatten(x for _, x in leaves)
    pairs = zip(leaves, jax.tree.leaves_with_path(boxed, is_leaf=is_rows), strict=True)
    return boxed if all(full[: len(path)] == path for (path, _), (full, _) in pairs) else tree
