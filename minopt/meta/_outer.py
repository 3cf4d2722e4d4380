"""Trains meta-parameters: after whole runs, or while the runs go on."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from .. import Optimizer, Params, State, Step
from .._arguments.kinds import check_entry
from .._numerics.checks import as_count, as_triple, check_nonnegative
from .._numerics.norms import count_not_finite
from .._triple.triple import accepted_keywords
from ._common import ProblemFn, for_each_key, loss_and_gradient, select


def clip(x: Any, value: Any = math.inf) -> jax.Array:
    """Each element of `x` limited to `[-value, value]`, in the dtype of `x`.

    >>> print(minopt.meta.clip(jnp.array([-jnp.inf, 0.5, 3.0]), 1))
    [-1.   0.5  1. ]
    """
    check_entry(check_nonnegative, "the value to clip at", value)
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(clip(x.real, value), clip(x.imag, value))
    with jax.numpy_dtype_promotion("standard"):
        # Selecting leaves the other elements exact, even in an integer array.
        return jnp.where(jnp.abs(x) > value, jnp.clip(x, -value, value).astype(x.dtype), x)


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
    """Minimizes `meta_objective` from `initial_meta_params`; returns `(final_params, store)`.

    At each of `steps` the objective gets `batch_size` keys split from `fold_in(key, step)`,
    and returns a scalar or `(scalar, aux)`. Its gradient is taken in `"reverse"` or `"forward"`
    `mode`, clipped by element at `clip_value`, and given to `meta_optimizer`.

    `store` has `step`, `mobj` and `mgrad` (unclipped, stacked leaf by leaf) for each step
    that `save_every` divides, and for none by default. `store["skipped"]` counts updates
    that were dropped because they were not finite; if there are any, this warns.

    >>> key, outer = jax.random.key(0), minopt.sgd(0.25)
    >>> print(minopt.meta.outer_loop(key, 1.0, lambda x, keys: x**2, outer, range(2))[0])
    0.25
    """
    if mode not in ("reverse", "forward"):
        raise ValueError(f'mode must be "reverse" or "forward", got {mode!r}')
    batch_size = as_count(batch_size=batch_size)

    def value_with_aux(params: Params, i: Step) -> tuple[jax.Array, jax.Array]:
        """Returns the objective twice, since `jacfwd` gives a value only as auxiliary data."""
        result = meta_objective(params, jax.random.split(jax.random.fold_in(key, i), batch_size))
        value = result[0] if isinstance(result, tuple) else result
        return value, value

    def estimate(i: Step, params: Params, runs: None) -> Any:
        """Returns `(grads, value, None)`, since no runs are carried between steps."""
        derivative = jax.grad if mode == "reverse" else jax.jacfwd
        return *derivative(value_with_aux, has_aux=True)(params, i), None

    arguments = initial_meta_params, meta_optimizer, steps, save_every, clip_value
    return _train_meta_params(estimate, *arguments)[:2]


def online_loop(
    key: jax.Array,
    initial_meta_params: Params,
    problem_fun: ProblemFn,
    optimizer_fun: Callable[[Params], Optimizer],
    meta_optimizer: Optimizer,
    steps: Iterable[int],
    *,
    horizon: int,
    window: int,
    estimator: Literal["persistent", "truncated"] = "persistent",
    batch_size: int = 64,
    sigma: float = 0.01,
    save_every: int | None = None,
    clip_value: float = math.inf,
) -> tuple[Params, dict[str, Any]]:
    """Minimizes the mean loss of runs of `horizon` steps, and updates every `window` steps.

    `batch_size` runs of `optimizer_fun(meta_params)` go on at staggered ages, each on a new
    problem from `problem_fun`. The `"truncated"` estimator differentiates through one window.
    The `"persistent"` one compares pairs of runs at `meta_params ± sigma · noise`, with one
    noise for a whole run (Vicol et al., 2021; Li et al., 2023). The result, `key`,
    `initial_meta_params`, `meta_optimizer`, `steps`, `save_every` and `clip_value` are as in
    `outer_loop`. `store["restarts"]` counts runs, or pairs, that were replaced because their
    loss or meta-gradient was not finite; if there are any, this warns.

    >>> problem, outer = minopt.meta.tasks.quad(4, -1, 0), minopt.adam(0.02)
    >>> size, store = minopt.meta.online_loop(
    ...     jax.random.key(0), 0.1, problem, minopt.sgd, outer, range(50), horizon=20, window=5)
    >>> print(size > 0.3, store["restarts"])
    True 0
    """
    if estimator not in ("persistent", "truncated"):
        raise ValueError(f'estimator must be "persistent" or "truncated", got {estimator!r}')
    horizon, window = as_count(horizon=horizon), as_count(window=window)
    if window > horizon:
        raise ValueError(f"window must not exceed horizon, got {window} and {horizon}")
    paired = estimator == "persistent"
    num_lanes, odd = divmod(as_count(batch_size=batch_size), 2 if paired else 1)
    if odd:
        raise ValueError(f"batch_size must be even, as runs come in pairs, got {batch_size}")
    if not (isinstance(sigma, numbers.Real | jax.Array) and 0 < float(sigma) < math.inf):
        raise ValueError(f"sigma must be a positive, finite number, got {sigma!r}")
    # Integers and keys cannot be moved a little, and 16 bits would round the noise away.
    dtypes = {str(jnp.result_type(x)) for x in jax.tree.leaves(initial_meta_params)}
    if not dtypes or dtypes - {"float32", "float64"}:
        raise TypeError(f"initial_meta_params must be float32 or float64, got {sorted(dtypes)}")
    windows_per_run = math.ceil(horizon / window)

    def unroll_window(meta_params: Params, key: jax.Array, age: jax.Array, state: State) -> Any:
        """Runs one window, and returns its score and the optimizer's state after it.

        Over a whole run, the windows' scores average to the run's mean loss.
        """
        # A closure cannot be carried between windows, so it is made again from its key.
        initial_params, loss_fun = problem_fun(key)
        init, update, get_params = as_triple("optimizer_fun's result", optimizer_fun(meta_params))
        fresh = init(initial_params)
        state = fresh if state is None else select(age <= 0, fresh, state)

        def step(state: State, i: Step) -> tuple[State, jax.Array]:
            loss, grads = loss_and_gradient(loss_fun, get_params(state), i)
            new = update(i, grads, state, **accepted_keywords(update, loss=loss))
            return select(i < horizon - 1, new, state), loss

        # A window that overhangs the horizon stands still at the last step.
        window_steps = age + jnp.arange(window + 1)
        clamped_steps = jnp.clip(window_steps, 0, horizon - 1)
        state, losses = jax.lax.scan(jax.remat(step, prevent_cse=False), state, clamped_steps[:-1])
        # A window scores the loss after each update, or its last update would get no derivative.
        losses = jnp.append(losses, loss_fun(get_params(state), clamped_steps[-1]))
        is_scored = (window_steps < horizon).at[0].set(age == 0)
        return jnp.sum(losses, dtype=float, where=is_scored) * (windows_per_run / horizon), state

    def persistent_estimate(
        meta_params: Params, key: jax.Array, age: jax.Array, pair: State
    ) -> Any:
        """Returns `((value, pair), grads)` for one window, as `value_and_grad` would.

        The gradient is estimated from a pair of runs at `meta_params ± noise`.
        """
        problem_key, noise_key = jax.random.split(key)
        center, unravel = ravel_pytree(meta_params)
        noise = float(sigma) * jax.random.normal(noise_key, center.shape, center.dtype)
        perturbed = jax.vmap(unravel)(jnp.stack([center + noise, center - noise]))
        unroll_pair = jax.vmap(unroll_window, (0, None, None, 0))
        values, pair = unroll_pair(perturbed, problem_key, age, pair)
        grads = noise * (values[0] - values[1]) / (2 * sigma**2)
        return (values.mean(), pair), unravel(grads.astype(center.dtype))

    def advance_lane(meta_params: Params, key: jax.Array, age: jax.Array, state: State) -> Any:
        """Advances one lane by a window, and restarts it if its run ended or diverged.

        A lane is a place in the batch, which holds one run or one pair at a time. At a negative age
        it has yet to begin. The result is `((value, grads), diverged, (key, age, state))`.
        """
        measure = persistent_estimate if paired else jax.value_and_grad(unroll_window, has_aux=True)
        next_key, run_key = jax.random.split(key)
        (value, state), grads = measure(meta_params, run_key, age, state)
        diverged = (age >= 0) & (count_not_finite((value, grads)) > 0)
        ended = diverged | (age + window >= horizon)
        key, age = select(ended, (next_key, 0), (key, age + window))
        return (value, grads), diverged, (key, age, state)

    def advance_all_lanes(meta_params: Params, *lane_states: Any) -> Any:
        return for_each_key(functools.partial(advance_lane, meta_params), *lane_states)

    def estimate(i: Step, meta_params: Params, runs: Any) -> Any:
        """Advances every lane, and returns the mean gradient and value, and the new `runs`."""
        lanes, restarts = runs
        results, diverged, new_lanes = advance_all_lanes(meta_params, *lanes)
        # The mean of the healthy lanes. Transposing lines each leaf's lanes up with the mask.
        value, grads = jax.tree.map(lambda x: jnp.mean(x.T, -1, where=~diverged).T, results)
        return grads, value, (new_lanes, restarts + diverged.sum())

    # Lanes begin one after another during a warm-up, so step 0 already sees every age.
    delays = [lane * windows_per_run // num_lanes for lane in range(num_lanes)]
    keys, ages = jax.random.split(key, num_lanes), -window * jnp.array(delays)
    *_, (_, _, shapes) = jax.eval_shape(advance_all_lanes, initial_meta_params, keys, ages, None)
    states = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    runs = (keys, ages, states), jnp.zeros((), int)
    arguments = initial_meta_params, meta_optimizer, steps, save_every, clip_value
    params, store, (_, restarts) = _train_meta_params(
        estimate, *arguments, runs, warm_up=max(delays)
    )
    if count := int(restarts):
        message = f"online_loop restarted {count} diverged runs. Start from a smaller step size"
        warnings.warn(f"{message}, or set clip_value", RuntimeWarning, stacklevel=2)
    return params, store | {"restarts": count}


def _train_meta_params(
    estimate: Callable[[Step, Params, Any], Any],
    initial_params: Params,
    meta_optimizer: Optimizer,
    steps: Iterable[int],
    save_every: int | None,
    clip_value: float,
    runs: Any = None,
    warm_up: int = 0,
) -> tuple[Params, dict[str, Any], Any]:
    """Runs the meta-optimizer for both public loops, and returns `(params, store, runs)`.

    At each step, `estimate(i, params, runs)` gives `(grads, value, runs)`, where `runs` is whatever
    the caller carries between steps. An update that is not finite is skipped and counted. Before
    the first step come `warm_up` calls of the same compiled program, which advance only `runs`.
    """
    if not isinstance(steps, Iterable):
        raise TypeError(f"steps must be an iterable, such as range(100), got {steps!r}")
    if save_every is not None:
        as_count(save_every=save_every)
    check_entry(check_nonnegative, "clip_value", clip_value)
    init, update, get_params = as_triple("meta_optimizer", meta_optimizer)

    @functools.partial(jax.jit, donate_argnames="runs")
    def meta_step(i: Step, state: State, skipped: jax.Array, runs: Any) -> Any:
        grads, value, runs = estimate(i, get_params(state), runs)
        clipped = jax.tree.map(lambda g: clip(g.conj(), clip_value), grads)
        new = update(i, clipped, state, **accepted_keywords(update, loss=value))
        # A finite gradient can still overflow the optimizer's moments.
        is_healthy = count_not_finite((value, grads, new)) == 0
        state = select(is_healthy, new, state)
        return state, jnp.where(is_healthy, skipped, skipped + 1), (value, grads), runs

    # A weakly typed leaf would change its type at the first step, and compile again.
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), init(initial_params))
    skipped, saved_steps, saved = jnp.zeros((), jnp.int32), [], []
    for _ in range(warm_up):
        *_, runs = meta_step(0, state, skipped, runs)
    for i in map(int, steps):
        state, skipped, record, runs = meta_step(i, state, skipped, runs)
        if save_every is not None and i % save_every == 0:
            saved_steps.append(i)
            saved.append(record)

    params = get_params(state)
    if saved:
        values, grads = jax.tree.map(lambda *xs: np.stack(xs), *jax.device_get(saved))
    else:
        examples = jnp.zeros(()), params
        values, grads = jax.tree.map(lambda x: np.empty((0, *x.shape), x.dtype), examples)
    if count := int(skipped):
        loop = "outer_loop" if runs is None else "online_loop"
        warnings.warn(
            f"{loop} skipped {count} updates that were not finite: an inner run may have "
            "diverged. Start from a smaller step size, or unroll fewer steps",
            RuntimeWarning,
            stacklevel=3,
        )
    store = {"step": np.array(saved_steps, int), "mobj": values, "mgrad": grads, "skipped": count}
    return params, store, runs
