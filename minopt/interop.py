"""Bridges to optax and NumPyro. Each imports its library when it is called."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from . import Optimizer, OptimizerState, Params, State, Step, Updates, set_params

__all__ = ["from_optax", "to_numpyro", "to_optax"]


class _OptaxState(NamedTuple):
    step: jax.Array
    state: OptimizerState


def _boxed_like(state: OptimizerState, tree: Any) -> Any:
    """Flax NNX gives `init` its arrays inside Variables, but `update` the arrays alone."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    if structure == state.tree_def or len(leaves) != state.tree_def.num_leaves:
        return tree
    boxed = state.tree_def.unflatten(x for _, x in leaves)
    pairs = zip(leaves, jax.tree.leaves_with_path(boxed), strict=True)
    return boxed if all(full[: len(path)] == path for (path, _), (full, _) in pairs) else tree


def _difference(new: jax.Array, old: jax.Array) -> jax.Array:
    # `apply_updates` adds something to every leaf, and a leaf may be an integer.
    if not jnp.issubdtype(new.dtype, jnp.inexact):
        return jnp.zeros_like(new)
    return jnp.where(jnp.isinf(old) & (new == old), 0, new - old)  # A frozen mask, say.


def to_optax(opt: Optimizer) -> Any:
    """A minopt triple as an `optax.GradientTransformation`.

    Its state has the fields `step` and `state`, which is the triple's. That holds a copy
    of the weights; the `params` given to `update` replace it, so changes are honoured.
    """
    import optax

    opt_init, opt_update, get_params = opt

    def init(params: Params) -> _OptaxState:
        return _OptaxState(jnp.zeros((), jnp.int32), opt_init(params))

    def update(
        grads: Updates, old: _OptaxState, params: Params = None
    ) -> tuple[Updates, _OptaxState]:
        state = old.state
        if params is None:
            params = get_params(state)
        else:
            state = set_params(state, _boxed_like(state, params))
        state = opt_update(old.step, _boxed_like(state, grads), state)
        changes = map(_difference, jax.tree.leaves(get_params(state)), jax.tree.leaves(params))
        updates = jax.tree.structure(grads).unflatten(changes)
        return updates, _OptaxState(optax.safe_increment(old.step), state)

    return optax.GradientTransformation(init, update)


def from_optax(tx: Any) -> Optimizer:
    """An optax transformation as a triple whose state is `(params, optax_state)`.

    optax counts its own steps, so `i` is ignored. minopt's wrappers and checkpoints do not
    take this triple; `make_step` and `minopt.meta` do.
    """
    import optax

    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"expected an optax transformation, got a {type(tx).__name__}")

    def init(params: Params) -> State:
        # Copies of their own, so that the state can be donated.
        params = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), params)
        return params, jax.tree.map(jnp.copy, tx.init(params))

    def update(i: Step, grads: Updates, state: State) -> State:
        params, inner = state
        updates, inner = tx.update(grads, inner, params)
        return optax.apply_updates(params, updates), inner

    return Optimizer(init, update, lambda state: state[0])


def to_numpyro(opt: Optimizer) -> Any:
    """The triple in the class that `numpyro.infer.SVI` takes as its `optim`."""
    from jax.example_libraries import optimizers

    return optimizers.Optimizer(*opt)
