"""Bytes for each weight under AdamW, as XLA counts them.

Nothing is run: the steps are compiled for this machine's backend, with the state donated.
"""

import functools
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models
import optax
from peers import optax_triple

import minopt
from examples import gpt2

ADAMW = minopt.adamw(1e-3)
# Each triple, and the dtype of its weights.
STATES = {
    "optax, float32": (optax_triple(optax.adamw(1e-3)), jnp.float32),
    "optax, bfloat16": (optax_triple(optax.adamw(1e-3)), jnp.bfloat16),
    "minopt, bfloat16": (ADAMW, jnp.bfloat16),
} | {
    f"`moments={m}, weights={w}`": (minopt.compact(ADAMW, moments=m, weights=w), jnp.bfloat16)
    for m, w in ((16, 32), (16, 16), (8, 16))
}
SMALL = functools.partial(minopt.compact, moments=16, weights=16)
STATES |= {
    "6 bytes, inside `guarded`": (minopt.guarded(SMALL(ADAMW)), jnp.bfloat16),
    "6 bytes, around `guarded`": (SMALL(minopt.guarded(ADAMW)), jnp.bfloat16),
}


def shapes(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), tree)


def count(tree: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(tree))


def resident_and_temporary(opt: Any, params: Any) -> list[str]:
    update = jax.jit(opt[1], donate_argnums=2).lower(0, params, jax.eval_shape(opt[0], params))
    memory = update.compile().memory_analysis()
    sizes = memory.output_size_in_bytes, memory.temp_size_in_bytes
    return [f"{size / count(params):.2f}" for size in sizes]


def peak(opt: Any, params: Any) -> str:
    """The state, the batch and all temporaries, gradients and activations among them."""
    tokens = jax.ShapeDtypeStruct((4, 65), jnp.int32)
    step = minopt.make_step(opt, gpt2.loss).lower(0, jax.eval_shape(opt[0], params), tokens)
    memory = step.compile().memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return f"{(memory.argument_size_in_bytes + new + memory.temp_size_in_bytes) / 1e6:,.0f} MB"


if __name__ == "__main__":
    harness.print_machine("optax")
    arrays = gpt2.random_arrays(depth=6, width=768, vocabulary=50257, positions=1024)
    distilgpt2, transformer = jax.eval_shape(gpt2.from_arrays, arrays), models.transformer()
    titles = [f"{m}, {k}" for m in ("Transformer", "distilgpt2") for k in ("resident", "temporary")]
    harness.header("State", *titles, "Peak of a whole step")
    for name, (opt, dtype) in STATES.items():
        small, large = shapes(transformer, dtype), shapes(distilgpt2, dtype)
        cells = resident_and_temporary(opt, small) + resident_and_temporary(opt, large)
        harness.row([name, *cells, peak(opt, large)])
