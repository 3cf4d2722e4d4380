"""Each library's optimizer as a contender. Jitted ones donate their state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Contender

import minopt


def clipped_recipes() -> dict[str, tuple[Any, Any]]:
    """The usual recipes around clipped AdamW, each as minopt's triple and as optax's own."""
    ours = minopt.clipped(minopt.adamw(1e-3), global_norm=1.0)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return {
        "`clipped`": (ours, theirs),
        "`guarded(clipped(...))`": (minopt.guarded(ours), optax.apply_if_finite(theirs, 10)),
        "`accumulate(clipped(...), 8)`": (minopt.accumulate(ours, 8), optax.MultiSteps(theirs, 8)),
    }


def optax_triple(tx: Any, slow: bool = False) -> tuple[Any, Any, Any]:
    """The usual optax loop. `slow` is for its lookahead, which keeps pairs of weights."""

    def init(params: Any) -> Any:
        params = optax.LookaheadParams.init_synced(params) if slow else params
        return params, tx.init(params)

    def update(i: int, grads: Any, state: Any) -> Any:
        updates, inner = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), inner

    return init, update, lambda state: state[0].fast if slow else state[0]


def contender(
    triple: Any, params: Any, loss: Callable[..., Any] | None = None, jit: bool = True
) -> Contender:
    """A whole step on `loss`, or else an update with given gradients."""
    init, update, get_params = triple

    def step(i: int, state: Any, *grads: Any) -> Any:
        return update(i, jax.grad(loss)(get_params(state)) if loss else grads[0], state)

    state = jax.tree.map(jnp.copy, init(params))
    return Contender(
        jax.jit(step, donate_argnums=1) if jit else step, state, () if loss else (params,)
    )


def torch_adam(params: Any, eight_bits: bool = False) -> Contender:
    """torch's fused float32 Adam, or the 8-bit AdamW of bitsandbytes on bfloat16 weights."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    dtype = torch.bfloat16 if eight_bits else torch.float32
    weights = [torch.tensor(np.array(x)).to(device, dtype) for x in jax.tree.leaves(params)]
    for w in weights:
        w.grad = w.clone()
    if eight_bits:
        import bitsandbytes

        opt = bitsandbytes.optim.AdamW8bit(weights, lr=1e-3)
    else:
        opt = torch.optim.Adam(weights, lr=1e-3, fused=True)

    def step(i: int, state: None) -> None:
        opt.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return Contender(step, None)


def in_place_add(params: Any) -> Contender:
    """Six array passes, over as much memory as Adam's four arrays take."""

    def step(i: int, state: Any, other: Any) -> Any:
        return jax.tree.map(jnp.add, state, other)

    def twice() -> Any:
        return jax.tree.map(jnp.copy, (params, params))

    return Contender(jax.jit(step, donate_argnums=1), twice(), (twice(),))
