"""What a step costs with `rows`, beside torch if it is installed, and with a frozen base."""

import functools
import importlib.util
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from peers import contender, optax_triple

import minopt
from examples import gpt2, lora

COUNT, WIDTH, ADAM = 1024, 32, minopt.adam(1e-3)


def batches(length: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Other rows at each step, so that they are not all in the cache."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((COUNT, WIDTH), np.float32)
    return [(rng.integers(length, size=COUNT), values) for _ in range(256)]


def with_rows(opt: Any, length: int) -> harness.Contender:
    grads = [minopt.rows(*map(jnp.asarray, batch)) for batch in batches(length)]
    update, state = jax.jit(opt.update_fn, donate_argnums=2), opt.init_fn(jnp.ones((length, WIDTH)))
    memory = update.lower(0, grads[0], state).compile().memory_analysis()
    return harness.Contender(
        lambda i, state: update(i, grads[i % len(grads)], state),
        state,
        temporary_bytes=memory.temp_size_in_bytes,
    )


def sparse_adam(length: int) -> harness.Contender:
    import torch

    table = torch.ones(length, WIDTH)
    sparse = functools.partial(torch.sparse_coo_tensor, size=table.shape, check_invariants=True)
    grads = [sparse(ids[None], values) for ids, values in batches(length)]
    opt = torch.optim.SparseAdam([table], lr=1e-3)

    def step(i: int, state: None) -> None:
        table.grad = grads[i % len(grads)]
        opt.step()

    return harness.Contender(step, None)


@minopt.optimizer(slots=("params", "total"))
def rowwise_adagrad(step_size: minopt.kit.Rate) -> Any:
    def update(i: Any, g: Any, slots: Any) -> Any:
        total = slots[1] + jnp.mean(g**2)
        return slots[0] - step_size * g / jnp.sqrt(total + 1e-8), total

    return lambda x: (x, 0.0), update, minopt.kit.first_slot


def rows(length: int = 1_000_000) -> None:
    rowwise = minopt.per_matrix(rowwise_adagrad(1e-3), "bo")
    makers = {
        "minopt": functools.partial(with_rows, ADAM, length),
        "minopt, row-wise Adagrad": functools.partial(with_rows, rowwise, length),
        "optax, dense": lambda: contender(
            optax_triple(optax.adam(1e-3)), jnp.ones((length, WIDTH))
        ),
    }
    if importlib.util.find_spec("torch"):
        makers["torch's `SparseAdam`"] = functools.partial(sparse_adam, length)
    harness.race_header()
    harness.report(f"Adam, {COUNT:,} rows of {length:,} × {WIDTH}", harness.race(makers, 1, 1))
    opt = minopt.guarded(minopt.clipped(ADAM, global_norm=1.0))
    makers = {f"{n:,} rows": functools.partial(with_rows, opt, n) for n in (length, 10 * length)}
    harness.report("The same in `guarded(clipped(...))`", harness.race(makers, 1, 1))


def frozen_base() -> None:
    """The compiler's counts for distilgpt2 on 4 × 64 tokens. Nothing is run."""
    arrays = gpt2.random_arrays(depth=6, width=768, vocabulary=50257, positions=1024)
    params = jax.eval_shape(lambda x: lora.with_adapters(gpt2.from_arrays(x)), arrays)
    groups = minopt.partition({0: ADAM, 1: minopt.frozen()}, {"adapters": 0, "base": 1})
    opt = minopt.guarded(minopt.clipped(groups, global_norm=1.0))

    def gradient(state: Any, tokens: Any, argnums: Any = (0,)) -> Any:
        params = opt.params_fn(state)
        return jax.grad(lora.loss, argnums)(params["adapters"], params["base"], tokens)

    def step(argnums: Any, state: Any, tokens: Any) -> Any:
        grads = {"base": None} | dict(zip(params, gradient(state, tokens, argnums), strict=False))
        return opt.update_fn(0, grads, state)

    harness.header("LoRA on distilgpt2", "GFLOPs")
    for name, function in {
        "The adapters' gradient alone": gradient,
        "A whole step, with `None` for the base": functools.partial(step, (0,)),
        "A whole step, with the base's gradient": functools.partial(step, (0, 1)),
    }.items():
        tokens = jax.ShapeDtypeStruct((4, 65), jnp.int32)
        lowered = jax.jit(function).lower(jax.eval_shape(opt.init_fn, params), tokens)
        harness.row([name, f"{lowered.compile().cost_analysis()['flops'] / 1e9:.2f}"])


if __name__ == "__main__":
    harness.print_machine("optax")
    rows()
    frozen_base()
