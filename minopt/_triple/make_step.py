"""A whole training step in one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._arguments.recipe import Recipe, recipe_of
from .._numerics.checks import as_triple
from .._numerics.types import State, Step
from .triple import Optimizer, accepted_keywords


def _refuse_other_loss(recipe: Recipe, loss_fn: Any) -> None:
    """Raises if a rule in this nest was given a loss of its own, which is not `loss_fn`."""
    for part in recipe.walk():
        takes_gradients = getattr(part.maker.build, "needs_gradients", True)
        if not takes_gradients and part.arguments.get("loss_fn", loss_fn) != loss_fn:
            raise TypeError(
                f"{part.maker.name} would minimize its own loss_fn, while the step reports "
                "another. Pass the same function to both, with no batch or has_aux, or call "
                "opt_update(i, None, state). For data, use minimize(loss_fn, params, args=data)"
            )


def make_step(
    opt: Optimizer, loss_fn: Callable[..., Any], has_aux: bool = False
) -> Callable[..., tuple[Any, State]]:
    """A jitted `step(i, state, *args) -> (loss, state)` of `opt` on `loss_fn(params, *args)`.

    The step donates `state`: use only the one that it returns. With `has_aux`, `loss_fn`
    returns `(loss, aux)` and the step `((loss, aux), state)`. Gradients of complex
    weights are conjugated, so that the step descends. The step passes the loss for
    `given("loss")`, and its own keywords for other `given` values.

    >>> opt = minopt.sgd(0.25)
    >>> step = minopt.make_step(opt, lambda x, target: (x - target) ** 2)
    >>> loss, state = step(0, opt.init_fn(0.0), 4.0)
    >>> print(loss, opt.params_fn(state))
    16.0 2.0
    """
    _, update, get_params = as_triple("opt", opt)
    value_and_grad = jax.value_and_grad(loss_fn, has_aux=has_aux, allow_int=True)

    @functools.partial(jax.jit, donate_argnums=1)
    def step(i: Step, state: State, *args: Any, **given: Any) -> tuple[Any, State]:
        if recipe := recipe_of(opt):
            _refuse_other_loss(recipe, None if args or has_aux else loss_fn)
        value, grads = value_and_grad(get_params(state), *args)
        grads = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)
        loss_keyword = accepted_keywords(update, loss=value[0] if has_aux else value)
        return value, update(i, grads, state, **loss_keyword | given)

    return step
