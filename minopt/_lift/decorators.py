"""`@optimizer` and `@wrapper`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, overload

from .._base.checks import as_names
from .._recipes.hyperparams import Hyperparam, guess
from .._recipes.recipe import Kind, Maker, Recipe, Wrapped
from .._recipes.stage import Stage, signed
from .._recipes.template import UNREAD
from .rule import ArrayRule
from .triple import Optimizer, present
from .wrapper import TreeRule, Wrapper

P = ParamSpec("P")


def maker_of(
    function: Callable[..., Any],
    lift: Callable[[Recipe], Stage],
    show: Any = present,
    **traits: Any,
) -> Any:
    """The function that users call, for an author's function that `lift` makes stages of."""

    def build(template: Recipe) -> Stage:
        maker, stage = template.maker, lift(template)
        return signed(maker.name, stage, bool(template.inner)) if maker.has_node else stage

    return Maker(function, build, show, **traits).public


def tried(recipe: Recipe) -> Optimizer:
    """Calls a rule's maker once, so that its own checks fail now and not at the first step."""
    if not recipe.maker.bare:
        kinds = recipe.maker.kinds
        declared = [name for name in kinds if isinstance(kinds[name], Hyperparam)]
        recipe.call(**{name: UNREAD for name in declared if callable(recipe.arguments[name])})
    return present(recipe)


def _bare_stage(template: Recipe) -> Stage:
    lifted = ArrayRule(template)
    _ = lifted.bare_functions
    return lifted.stage()


def _kinds(hyperparams: Any, leaf_hyperparams: Any) -> dict[str, Kind]:
    whole = dict.fromkeys(as_names("hyperparams", hyperparams), Hyperparam(varies_by="nothing"))
    return whole | dict.fromkeys(as_names("leaf_hyperparams", leaf_hyperparams), Hyperparam())


@overload
def optimizer(opt_maker: Callable[P, Any], /) -> Callable[P, Optimizer]: ...
@overload
def optimizer(
    *,
    elementwise: bool | None = None,
    slots: Sequence[str] | None = None,
    hyperparams: Sequence[str] | None = None,
    whole_tree: bool = False,
    counters: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]: ...
def optimizer(
    opt_maker: Any = None,
    *,
    elementwise: bool | None = None,
    slots: Sequence[str] | None = None,
    hyperparams: Sequence[str] | None = None,
    whole_tree: bool = False,
    counters: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
) -> Any:
    """Lifts a maker of `(init, update, get_params)` on one array to pytrees.

    Bare, it calls those functions once per leaf, with no jit, cast or shape check. With
    any keyword, the rule is compiled and checked as the built-in ones are.

    Args:
        opt_maker: the decorated function.
        elementwise: promises that each element is updated on its own, so that the rule
            may be given small leaves in one buffer. A whole-tree rule may also take sums
            over the whole tree.
        slots: a name for each entry of the state. The weights' slot is `"params"`.
        hyperparams: the arguments that may be scheduled, adjustable or `per_leaf`. The
            maker gets their values at this step. For a whole-tree rule, each is one number.
        whole_tree: the functions get trees in place of arrays.
        counters: for a whole-tree rule, names for the entries that follow the slots and are
            not trees like the parameters.
        leaf_hyperparams: for a whole-tree rule, the hyperparameters that may be `per_leaf`.
            The maker gets each as a tree like the gradients.

    >>> @minopt.optimizer(elementwise=True, slots=("params",), hyperparams=("step_size",))
    ... def sign_sgd(step_size):
    ...     return lambda x: x, lambda i, g, x: x - step_size * jnp.sign(g), lambda x: x
    >>> opt_init, opt_update, get_params = sign_sgd(0.5)
    >>> print(get_params(opt_update(0, jnp.array([3.0, -9.0]), opt_init(jnp.zeros(2)))))
    [-0.5  0.5]
    """
    names = None if slots is None else as_names("slots", slots)
    if (whole_tree or names is not None) and "params" not in (names or ()):
        raise ValueError(f'slots must be distinct names that include "params", got {slots!r}')
    if not whole_tree and (counters or leaf_hyperparams):
        raise ValueError("counters and leaf_hyperparams are for a rule with whole_tree=True")

    def lift(function: Callable[..., Any]) -> Any:
        if whole_tree:
            assert names
            entries = as_names("slots and counters", (*names, *as_names("counters", counters)))
            rule = functools.partial(
                TreeRule, slots=names, elementwise=bool(elementwise), counters=entries[len(names) :]
            )
            kinds = _kinds(hyperparams or (), leaf_hyperparams)
            return maker_of(function, lambda t: rule(t).stage(), kinds=kinds)
        if elementwise is None and slots is None and hyperparams is None:
            return maker_of(function, _bare_stage, bare=True)
        kinds = dict.fromkeys(as_names("hyperparams", hyperparams or ()), Hyperparam())
        traits = {"guess": guess} if hyperparams is None else {"kinds": kinds}
        return maker_of(
            function, lambda t: ArrayRule(t, names, bool(elementwise)).stage(), tried, **traits
        )

    return lift if opt_maker is None else lift(opt_maker)


def wrapper(
    maker: Any = None,
    *,
    elementwise: bool = False,
    slots: Sequence[str] = (),
    hyperparams: Sequence[str] = (),
    leaf_hyperparams: Sequence[str] = (),
    evaluate: str | None = None,
    lasting: Sequence[str] = (),
    clock: str | None = None,
) -> Any:
    """Makes a wrapper from `maker(inner, ...) -> (init, update)`.

    `init(params)` and `update(i, grads, state, own)` both return `(state, own)`: the state
    of `inner`, and a dict of the wrapper's own entries. `inner` has the methods
    `init(params)`, `update(i, grads, state)`, `params(state, frozen=True)`,
    `set_params(state, params)` and `reset(state)`. Trees hold floats of 32 bits at least.

    Args:
        maker: the decorated function.
        elementwise: promises only elementwise arithmetic and sums over the whole tree, so
            that trees may be dicts of shared buffers, which is faster.
        slots: the entries of `own` that are trees like the parameters. The rest are counters.
        hyperparams: the arguments that may be scheduled or adjustable. Each is one number.
        leaf_hyperparams: those that may also be `per_leaf`. Each is a tree like `grads`.
        evaluate: the slot that holds the weights for `eval_params`.
        lasting: the entries that outlive a reset.
        clock: the counter that schedules inside this wrapper read in place of the step.

    >>> @minopt.wrapper(elementwise=True, hyperparams=("factor",))
    ... def scaled(inner, factor):
    ...     def update(i, grads, state, own):
    ...         return inner.update(i, jax.tree.map(lambda g: factor * g, grads), state), own
    ...
    ...     return lambda params: (inner.init(params), {}), update
    >>> opt_init, opt_update, get_params = scaled(minopt.sgd(1.0), 0.5)
    >>> print(get_params(opt_update(0, 4.0, opt_init(0.0))))
    -2.0
    """
    names, kinds = as_names("slots", slots), _kinds(hyperparams, leaf_hyperparams)
    if "params" in names:
        raise ValueError('the slot "params" belongs to the rule: give the wrapper\'s another name')
    if evaluate is not None and evaluate not in names:
        raise ValueError(f"evaluate must be one of the slots {names}, got {evaluate!r}")
    options = (names, elementwise, (evaluate,) if evaluate else (), as_names("lasting", lasting))

    def lift(function: Callable[..., Any], **private: Kind) -> Any:
        first = next(iter(inspect.signature(function).parameters), "inner")
        declared = {first: Wrapped()} | kinds | private
        return maker_of(
            function, lambda t: Wrapper(t, *options).stage(), kinds=declared, clock=clock
        )

    return lift if maker is None else lift(maker)
