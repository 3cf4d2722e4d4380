"""Values for hyperparameters other than numbers and schedules."""

from collections.abc import Callable
from typing import Any

from ._base.checks import check_number, describe
from ._base.types import Scalar
from ._recipes.hyperparams import Factors, Product, factors_of
from ._recipes.recipe import Maker, Recipe, built_in


def _value(function: Callable[..., Factors]) -> Callable[..., Any]:
    return built_in(Maker(function, Recipe.call, Product, returns="hyperparameter").public)


@_value
def per_leaf(tree: Any) -> Factors:
    """A hyperparameter with a value for each parameter.

    Args:
        tree: a tree like the parameters, a prefix of one, or a function from the
            parameters' shapes and dtypes to one. An entry is a number, or an array that
            broadcasts against its leaf, such as `(layers, 1, 1)`.

    >>> opt_init, opt_update, get_params = minopt.sgd(minopt.per_leaf([0.5, 2.0]))
    >>> print(*get_params(opt_update(0, [1.0, 1.0], opt_init([0.0, 0.0]))))
    -0.5 -2.0
    """
    return Factors(trees=(tree,))


@_value
def adjustable(name: str, value: Scalar) -> Factors:
    """A hyperparameter that lives in the state, where `adjust` changes it.

    Args:
        name: its name in `counters(state)`. One name is one value, wherever it is used.
        value: what a fresh state holds.

    >>> state = minopt.sgd(minopt.adjustable("rate", 0.5)).init_fn(1.0)
    >>> print(minopt.counters(state)["rate"])
    0.5
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"the name of an adjustable must be some text, got {describe(name)}")
    check_number(**{name: value})
    return Factors(adjustables=((name, value),))


@_value
def product(*factors: Any) -> Factors:
    """A hyperparameter that is the product of others.

    Args:
        factors: numbers, schedules, `per_leaf` trees, `adjustable` values or products.

    >>> minopt.product(minopt.warmup(1.0, 4), 0.5)(2)
    0.25
    """
    for factor in factors:
        if not callable(factor):
            check_number(factor=factor)
    return Factors(*(sum(column, ()) for column in zip(*map(factors_of, factors), strict=True)))
