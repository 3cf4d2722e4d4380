"""Scores an optimizer on random problems."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import Optimizer, Params, l2_norm
from .._numerics.checks import as_count
from . import losses
from ._common import Decorator, ProblemFn, for_each_key
from ._unroll import unroll_scan


def build_metaobj(
    problem_fun: ProblemFn,
    optimizer_fun: Callable[[Params], Optimizer],
    num_inner_steps: int,
    meta_loss: Callable[[jax.Array], jax.Array] = losses.mean,
    l2_penalty: Any = 0.0,
    decorator: Decorator = jax.remat,
) -> Callable[[Params, jax.Array], tuple[jax.Array, jax.Array]]:
    """`objective(meta_params, prng_key) -> (value, losses)` for `outer_loop`.

    It runs `optimizer_fun(meta_params)` on `problem_fun(prng_key)` for `num_inner_steps`,
    and `value = meta_loss(losses) + l2_penalty · norm(meta_params)`. A batch of keys gives
    the mean value and the stacked curves. `decorator` is `unroll_scan`'s.

    >>> objective = minopt.meta.build_metaobj(minopt.meta.tasks.quad(4, 0, 0), minopt.sgd, 2)
    >>> print(f"{objective(0.5, jax.random.key(0))[0]:.3f}")
    0.625
    """
    as_count(num_inner_steps=num_inner_steps)

    def objective(meta_params: Params, prng_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def score_run(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_typed_key = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
            if key.ndim > (0 if is_typed_key else 1):
                return for_each_key(score_run, key)
            opt = optimizer_fun(meta_params)
            _, curve = unroll_scan(*problem_fun(key), opt, num_inner_steps, decorator)
            return meta_loss(curve), curve

        values, curves = score_run(prng_key)
        return jnp.mean(values) + l2_penalty * l2_norm(meta_params), curves

    return objective


def evaluate(
    opt: Optimizer,
    problem_fun: ProblemFn,
    num_steps: int,
    eval_key: jax.Array,
    num_repeats: int = 64,
) -> np.ndarray:
    """Loss curves of `opt`, shaped `(num_repeats, num_steps)`, on `problem_fun`'s problems.

    Their keys are split from `eval_key`, so two optimizers can meet the same ones.

    >>> problem = minopt.meta.tasks.quad(4, -1, 0)
    >>> minopt.meta.evaluate(minopt.sgd(0.5), problem, 10, jax.random.key(0), 3).shape
    (3, 10)
    """
    keys = jax.random.split(eval_key, as_count(num_repeats=num_repeats))

    def curve(key: jax.Array) -> jax.Array:
        return unroll_scan(*problem_fun(key), opt, num_steps)[1]

    return np.array(jax.jit(lambda keys: for_each_key(curve, keys))(keys))
