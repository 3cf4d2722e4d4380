"""Trains meta-parameters."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .. import Optimizer, Params, State, Step
from ._common import whole


def clip(x: Any, value: Any = math.inf) -> jax.Array:
    """Each element limited to `[-value, value]`, in the dtype of `x`.

    >>> print(minopt.meta.clip(jnp.array([-jnp.inf, 0.5, 3.0]), 1))
    [-1.   0.5  1. ]
    """
    if not isinstance(value, jax.core.Tracer) and not np.all(np.asarray(value) >= 0):
        raise ValueError(f"the value to clip at must be 0 or more, got {value}")
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(clip(x.real, value), clip(x.imag, value))
    with jax.numpy_dtype_promotion("standard"):
        # Selecting leaves the other elements exact, even in an integer array.
        return jnp.where(jnp.abs(x) > value, jnp.clip(x, -value, value).astype(x.dtype), x)


def _is_finite(tree: Any) -> jax.Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.array([jnp.isfinite(x).all() for x in floats]).all()


def outer_loop(
    key: jax.Array,
    initial_meta_params: Params,
    meta_objective: Callable[[Params, jax.Array], Any],
    meta_optimizer: Optimizer,
    steps: Iterable[int],
    batch_size: int = 1,
    save_every: int | None = None,
    clip_value: float = math.inf,
    mode: Literal["reverse", "forward"] = "reverse",
) -> tuple[Params, dict[str, Any]]:
    """Minimizes `meta_objective` and returns `(final_params, store)`.

    At each step the objective gets `batch_size` keys split from `fold_in(key, step)`, and
    returns a scalar or `(scalar, aux)`. Meta-gradients are clipped by element.

    `store` has `step`, `mobj` and `mgrad` (unclipped, stacked leaf by leaf) for each step
    that `save_every` divides, and for none by default. `store["skipped"]` counts updates
    that were dropped because they were not finite; if there are any, this warns.
    """
    if mode not in ("reverse", "forward"):
        raise ValueError(f'mode must be "reverse" or "forward", got {mode!r}')
    if not isinstance(steps, Iterable):
        raise TypeError(f"steps must be an iterable, such as range(100), got {steps!r}")
    whole("batch_size", batch_size, 1)
    if save_every is not None:
        whole("save_every", save_every, 1)
    init, update, get_params = meta_optimizer

    def value_twice(params: Params, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = meta_objective(params, keys)
        value = result[0] if isinstance(result, tuple) else result
        return value, value

    differentiate = (jax.grad if mode == "reverse" else jax.jacfwd)(value_twice, has_aux=True)

    @jax.jit
    def advance(i: Step, state: State, skipped: jax.Array) -> Any:
        keys = jax.random.split(jax.random.fold_in(key, i), batch_size)
        grads, value = differentiate(get_params(state), keys)
        new = update(i, jax.tree.map(lambda g: clip(g.conj(), clip_value), grads), state)
        # A finite gradient can still overflow the optimizer's moments.
        good = _is_finite((value, grads, jax.tree.map(jnp.asarray, new)))
        state = jax.tree.map(lambda a, b: jnp.where(good, a, b), new, state)
        return state, jnp.where(good, skipped, skipped + 1), (value, grads)

    # A weakly typed leaf would change its type at the first step, and compile again.
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), init(initial_meta_params))
    skipped, saved_steps, saved = jnp.zeros((), jnp.int32), [], []
    for i in map(int, steps):
        state, skipped, record = advance(i, state, skipped)
        if save_every is not None and i % save_every == 0:
            saved_steps.append(i)
            saved.append(record)

    params = get_params(state)
    if saved:
        values, grads = jax.tree.map(lambda *xs: np.stack(xs), *jax.device_get(saved))
    else:
        values, grads = jax.tree.map(
            lambda x: np.empty((0, *x.shape), x.dtype), (jnp.zeros(()), params)
        )
    if count := int(skipped):
        warnings.warn(
            f"outer_loop skipped {count} updates that were not finite: an inner run may have "
            "diverged. Start from a smaller step size, or unroll fewer steps",
            RuntimeWarning,
            stacklevel=2,
        )
    return params, {
        "step": np.array(saved_steps, int),
        "mobj": values,
        "mgrad": grads,
        "skipped": count,
    }
