"""Values for hyperparameters other than numbers and schedules."""

from collections.abc import Callable
from typing import Any, ParamSpec

from .._numerics.checks import check_number, describe
from .._numerics.types import Scalar
from .kinds import Factors, Product, factors_of
from .recipe import Maker, Recipe

P = ParamSpec("P")


def _hyperparam_maker(function: Callable[P, Factors]) -> Callable[P, Any]:
    """Turns a function that returns `Factors` into a public maker that returns a `Product`.

    A `Product` remembers the call that made it, so it can be compared, pickled and put in a config.
    """
    return Maker(function, Recipe.call, Product, returns="hyperparameter").public


@_hyperparam_maker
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


@_hyperparam_maker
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


@_hyperparam_maker
def given(name: str) -> Factors:
    """A hyperparameter that each update is passed, as the keyword `name`.

    Inside `accumulate` and `all_reduce` it is averaged, or summed, as the gradients are.
    `make_step`, `minopt.meta` and `minopt.interop` supply the one named `"loss"`.

    >>> opt_init, opt_update, get_params = minopt.sgd(minopt.given("rate"))
    >>> print(get_params(opt_update(0, 4.0, opt_init(0.0), rate=0.5)))
    -2.0
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"the name of a given must be some text, got {describe(name)}")
    if name in ("i", "grad_tree", "opt_state", "self"):
        raise ValueError(f"opt_update has an argument {name!r} of its own: choose another name")
    return Factors(givens=(name,))


@_hyperparam_maker
def product(*factors: Any) -> Factors:
    """A hyperparameter that is the product of others.

    Args:
        factors: numbers, schedules, `per_leaf` trees, `adjustable` or `given` values, or products.

    >>> minopt.product(minopt.warmup(1.0, 4), 0.5)(2)
    0.25
    """
    for factor in factors:
        if not callable(factor):
            check_number(factor=factor)
    # Each field of `Factors` is a tuple, so a product concatenates them field by field.
    fields = zip(*map(factors_of, factors), strict=True)
    return Factors(*(sum(tuples, ()) for tuples in fields))
