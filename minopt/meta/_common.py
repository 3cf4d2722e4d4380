"""Types and helpers that the meta-optimization functions share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .. import Params, Step, Updates

LossFn = Callable[[Params, Step], jax.Array]
ProblemFn = Callable[[jax.Array], tuple[Params, LossFn]]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Returns the pytree `if_true` where `condition` holds, and otherwise `if_false`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def for_each_key(function: Callable[..., Any], keys: jax.Array, *others: Any) -> Any:
    """Returns `vmap(function)(keys, *others)`, with each example drawing from its own key."""
    # Under vmap, JAX makes all the draws of a batch of "rbg" keys from the first key alone.
    if "rbg" in str(jax.random.key_impl(keys)):
        return jax.lax.map(lambda example: function(*example), (keys, *others))
    return jax.vmap(function)(keys, *others)


def loss_and_gradient(loss_fun: LossFn, params: Params, step: Step) -> tuple[jax.Array, Updates]:
    """Returns the loss and its gradient, conjugated so that complex weights descend too."""
    loss, grads = jax.value_and_grad(loss_fun, allow_int=True)(params, step)
    return loss, jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)
