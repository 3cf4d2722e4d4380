"""Runs an optimizer on a loss."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .. import Optimizer, Params, State, Step, unpack_optimizer_state
from .._numerics.checks import as_count, as_triple
from .._triple.triple import accepted_keywords
from ._common import Decorator, LossFn, loss_and_gradient


def unroll_scan(
    initial_params: Params,
    loss_fun: LossFn,
    optimizer: Optimizer,
    num_steps: int,
    decorator: Decorator = jax.remat,
) -> tuple[Params, jax.Array]:
    """`(final_params, losses)` after `num_steps` updates, differentiable in both modes.

    `optimizer` descends `loss_fun(params, step)` from `initial_params`, in about √num_steps blocks.
    `decorator` wraps each step and block; by default, reverse mode keeps about 2√num_steps states.

    >>> def final(step_size):
    ...     opt = minopt.sgd(step_size)
    ...     return minopt.meta.unroll_scan(1.0, lambda x, step: x**2 / 2, opt, 2)[0]
    >>> print(final(0.5), jax.grad(final)(0.5))
    0.25 -1.0
    """
    num_steps = 0 if num_steps == 0 else as_count(num_steps=num_steps)
    init, update, get_params = as_triple("optimizer", optimizer)

    @decorator
    def step(state: State, i: Step) -> tuple[State, jax.Array]:
        loss, grads = loss_and_gradient(loss_fun, get_params(state), i)
        return update(i, grads, state, **accepted_keywords(update, loss=loss)), loss

    def block(state: State, steps: jax.Array) -> tuple[State, jax.Array]:
        return jax.lax.scan(step, state, steps)

    block_size = max(math.isqrt(num_steps), 1)
    steps_in_blocks = num_steps - num_steps % block_size
    steps = jnp.arange(num_steps)
    blocks = steps[:steps_in_blocks].reshape(-1, block_size)
    state, losses = jax.lax.scan(decorator(block), init(initial_params), blocks)
    losses = losses.reshape(steps_in_blocks)
    if steps_in_blocks < num_steps:
        state, rest = decorator(block)(state, steps[steps_in_blocks:])
        losses = jnp.concatenate([losses, rest])
    return get_params(state), losses


def unroll_for(
    initial_params: Params,
    loss_fun: LossFn,
    optimizer: Optimizer,
    extract_state: Callable[[Any], Any],
    steps: Iterable[Step],
) -> dict[str, list[Any]]:
    """Trains as `unroll_scan` does, but in Python, and records each of `steps` before its update.

    `initial_params`, `loss_fun` and `optimizer` are as there.

    Returns host-side lists under `loss`, `params`, `gradient` and `state`. An entry of `state` is
    the list of `extract_state` of each parameter's own state, in the order of
    `jax.tree.leaves`. A state that is no `OptimizerState` counts as one parameter's.

    >>> store = minopt.meta.unroll_for(1.0, lambda x, step: x**2, minopt.sgd(0.25), abs, range(3))
    >>> print(*store["params"])
    1.0 0.5 0.25
    """
    init, update, get_params = as_triple("optimizer", optimizer)
    differentiate = jax.jit(functools.partial(loss_and_gradient, loss_fun))
    store: dict[str, list[Any]] = {"loss": [], "params": [], "state": [], "gradient": []}
    state = init(initial_params)
    for i in steps:
        params = get_params(state)
        loss, grads = differentiate(params, i)
        extracted = [extract_state(subtree) for subtree in _per_parameter_states(state)]
        for record, value in zip(store.values(), (loss, params, extracted, grads), strict=True):
            record.append(jax.device_get(value))
        state = update(i, grads, state, **accepted_keywords(update, loss=loss))
    return store


def _per_parameter_states(state: State) -> list[Any]:
    """Returns each parameter's own state, or `[state]` if `state` is no `OptimizerState`."""
    if not hasattr(state, "tree_def"):
        return [state]
    return [point.subtree for point in jax.tree.leaves(unpack_optimizer_state(state))]
