"""Unbiased rounding to floats of fewer than 32 bits.

Rounding to the nearest bfloat16 loses every change below 0.2%, so an average with a decay
of 0.999 stops moving. Rounding up with a chance equal to the part cut off keeps it right.
"""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import workarounds
from .types import Array, Step

NEAREST = np.uint32(2**31)  # The noise that rounds to the nearest.


def _hash(word: Array) -> Array:
    """32 bits, each of which depends on all of the word's."""
    for shift in (16, 13, 16):
        word = (word + 1) * np.uint32(0x9E3779B9)  # 2³² over the golden ratio.
        word ^= word >> shift
    return word


def _word(step: Step) -> Array:
    return jnp.asarray(step % 2**30).astype(jnp.uint32)


def step_noise(step: Step) -> Array:
    """32 uniform bits for a step: the same for every element and layout.

    All elements err together, so their errors must cancel soon: the step's bits in reverse spread
    evenly over the steps. But then a gradient that comes at a fixed period would meet the same
    noise again and again. So each bit is also flipped by a hash of those below it, which keeps
    the spread and shuffles the order.
    """
    bits = _word(step)
    for width in (1, 2, 4, 8, 16):
        lower = np.uint32((2**32 - 1) // (2**width + 1))
        bits = ((bits >> width) & lower) | ((bits & lower) << width)
    for even in np.array([0x9E3779B8, 0x6A09E666, 0xBB67AE86, 0x3C6EF372], np.uint32):
        bits += even + 1
        bits ^= bits * even
    return bits


def noise_key(name: str) -> Array:
    """Two words that choose an array's noise."""
    key = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")
    return workarounds.hide_constant_on_cpu(key)


def element_noise(shape: tuple[int, ...], step: Step, key: Array, even: bool = False) -> Array:
    """32 uniform bits for each element, which are linear in its position, and so cheap.

    They are independent between steps, and between any two elements. With `even`, each element
    gets `step_noise` in an order of its own instead. That is for 8 bits, where independent errors
    would let a slow average stray by a third; the price is a bias of under one code.
    """
    if even:
        start = step_noise(step)
        stride = 2 * start
    else:
        stride = _hash(_word(step))
        start = _hash(stride)
    position = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(shape):
        position = position * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    # In two parts, since a TPU's compiler counts a fifth more cycles for their sum's product.
    return (stride * position + start) + ((key[0] | 1) * position + key[1])


def content_noise(x: Array, key: Array) -> Array:
    """`element_noise` where there is no step. It is drawn anew whenever any element changes."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)
    # Hashed, since noise that moved no element would come again for ever.
    return _hash(element_noise(x.shape, jnp.sum(_hash(bits), dtype=jnp.uint32), key))


def add_noise(x: Array, noise: Array, kept: int) -> Array:
    """The bits of a float32, raised so that cutting its mantissa to `kept` bits is unbiased."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(jnp.isnan(x), bits, bits + (noise >> (9 + kept)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(x: Array, dtype: Any, noise: Array) -> Array:
    """`x` in a narrow dtype, rounded up or down as 32 uniform bits of `noise` say."""
    x, kept = x.astype(jnp.float32), int(jnp.finfo(dtype).nmant)
    if jnp.dtype(dtype) == jnp.bfloat16:  # It is a float32's upper half, so a cast is needless.
        return lax.bitcast_convert_type((add_noise(x, noise, kept) >> 16).astype(jnp.uint16), dtype)
    # Below its least normal number, a float16 has that number's spacing, so it is rounded there.
    least = float(jnp.finfo(dtype).tiny)
    lift = jnp.where(jnp.abs(x) < least, jnp.copysign(least, x), 0)
    bits = add_noise(x + lift, noise, kept) >> (23 - kept) << (23 - kept)
    return (lax.bitcast_convert_type(bits, jnp.float32) - lift).astype(dtype)


@round_to.defjvp
def _round_to_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, noise = primals
    return round_to(x, dtype, noise), tangents[0].astype(dtype)
