"""Masks, labels, axes and per-leaf values for parameters in the boxes of Flax NNX.

NNX gives `init` each array inside a Variable, which adds `.value` to its path, and gives
`update` the arrays alone. An argument that follows the parameters must mean the same to both.
"""

from collections.abc import Callable
from typing import Any

import jax

from .._base.paths import is_function
from .._base.types import Params
from .._hyperparams import per_leaf, product
from .._lift.triple import Optimizer
from .._recipes.kinds import LeafOption, Product
from .._recipes.recipe import Recipe, Wrapped, recipe_of


def _is_variable(value: Any) -> bool:
    return hasattr(value, "get_metadata")


def _unboxed(tree: Any) -> Any:
    """The tree without its Variables. It is a prefix of the old one, so it fits both forms."""

    def content(x: Any) -> Any:
        return jax.tree.leaves(x, is_leaf=lambda part: part is not x)[0] if _is_variable(x) else x

    return jax.tree.map(content, tree, is_leaf=_is_variable)


def _variety(answer: Any) -> int:
    return len(set(map(repr, jax.tree.leaves(answer, is_leaf=lambda entry: entry is None))))


def _ask(function: Callable[[Params], Any], params: Params) -> Any:
    """The function's answer for the arrays alone, as optax has it.

    One that was written for Variables fails on those, or tells fewer leaves apart, as
    `path[-2].key == "kernel"` does. It gets the Variables.
    """
    if not any(map(_is_variable, jax.tree.leaves(params, is_leaf=_is_variable))):
        return _unboxed(function(params))
    answers, errors = [], []
    for form in (_unboxed(params), params):
        try:
            answers.append(_unboxed(function(form)))
        except Exception as error:
            errors.append(error)
    if not answers:
        raise errors[0]
    return max(answers, key=_variety)


def _entries(value: Any) -> Any:
    return (lambda params: _ask(value, params)) if is_function(value) else _unboxed(value)


def _argument(kind: Any, value: Any) -> Any:
    if isinstance(kind, LeafOption):
        return _entries(value)
    if isinstance(kind, Wrapped) and kind.by_label:
        return {label: accepting_flax_variables(inner) for label, inner in value.items()}
    if isinstance(kind, Wrapped):
        return accepting_flax_variables(value)
    made: Any = value._recipe if isinstance(value, Product) else None
    if made and made.maker.public is per_leaf:
        return per_leaf(_entries(made.arguments["tree"]))
    if made and made.maker.public is product:
        return product(*(_argument(kind, factor) for factor in made.arguments["factors"]))
    return value


def accepting_flax_variables(opt: Optimizer | Recipe) -> Any:
    """The same optimizer, with arguments that fit the parameters with or without Variables."""
    recipe = recipe_of(opt)
    if recipe is None or recipe.maker.bare:
        return opt
    maker, arguments = recipe.maker, recipe.arguments
    return maker.make({name: _argument(maker.kind(name, x), x) for name, x in arguments.items()})
