"""The parameter trees and losses that the benchmarks use."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Model = tuple[Any, Callable[[Any], jax.Array]]


def arrays(shapes: Sequence[tuple[int, ...]], seed: int = 0) -> list[jax.Array]:
    rng = np.random.default_rng(seed)
    return [jnp.asarray(0.1 * rng.standard_normal(shape, np.float32)) for shape in shapes]


def mlp() -> list[jax.Array]:
    return arrays([(64, 128), (128,), (128, 128), (128,), (128, 10), (10,)])


def many_leaves(count: int = 1000) -> list[jax.Array]:
    return arrays([(32, 32), (32,), (32,), (32,)] * (count // 4))


def mid_sized() -> dict[str, list[jax.Array]]:
    """Just under and just over the size up to which leaves share a buffer."""
    return {f"40 leaves of {100 * rows:,}": arrays([(rows, 100)] * 40) for rows in (50, 100)}


def two_large() -> list[jax.Array]:
    return arrays([(4096, 4096)] * 2)


def transformer(width: int = 256) -> list[jax.Array]:
    """12 GPT-2-style blocks, 8,192 tokens and 512 positions: 146 leaves."""
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return arrays([(8192, width), (512, width), *(norm + attention + norm + feed_forward) * 12])


def separable() -> Model:
    """200 leaves of 1 to 7 elements."""

    def loss(params: Any) -> jax.Array:
        return sum(jnp.sum((x - 1) ** 2) for x in params)

    return arrays([(1 + n % 7,) for n in range(200)]), loss


def residual(layers: int = 50, width: int = 32) -> Model:
    """Residual layers with layer norm, on a batch of 16."""
    inputs, targets = arrays([(16, width)] * 2, seed=1)

    def loss(params: Any) -> jax.Array:
        h = inputs
        for w, b, gain, shift in params:
            h += jnp.tanh((jax.nn.standardize(h) * gain + shift) @ w + b)
        return jnp.mean((h - targets) ** 2)

    return [arrays([(width, width), *[(width,)] * 3], seed) for seed in range(layers)], loss


def square_layers() -> Model:
    """Eight layers of 512×512. The batch is so small that a step's memory is the optimizer's."""
    [inputs] = arrays([(8, 512)], seed=1)
    return arrays([(512, 512)] * 8), lambda params: layers_loss(params, inputs)


def cheap_loss(params: Any) -> jax.Array:
    """A loss of any leaves, each of which is multiplied by a batch of four."""
    return sum(jnp.tanh(jnp.ones((4, len(x))) @ x).sum() for x in jax.tree.leaves(params))


def layers_loss(params: Any, inputs: jax.Array) -> jax.Array:
    for w in jax.tree.leaves(params):
        inputs = jnp.tanh(inputs @ w)
    return jnp.mean(inputs**2)
