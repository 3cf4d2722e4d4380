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
    """Returns a 32-bit hash of each uint32, in which every bit depends on all the input's bits."""
    for shift in (16, 13, 16):
        word = (word + 1) * np.uint32(0x9E3779B9)  # 2³² over the golden ratio.
        word ^= word >> shift
    return word


def _step_as_uint32(step: Step) -> Array:
    """Returns the step modulo 2³⁰ as a uint32, whether it was an integer or a float."""
    return jnp.asarray(step % 2**30).astype(jnp.uint32)


def step_noise(step: Step) -> Array:
    """Returns 32 uniform bits to round with at this step, the same for every element and layout.

    All elements then err in the same direction, so the errors must cancel within a few steps. The
    step's bits in reverse order do that, since they cover the range evenly. But a gradient that
    comes at a fixed period would then meet the same noise again and again. So each bit is also
    flipped by a hash of those below it, which keeps the even cover and shuffles its order.
    """
    bits = _step_as_uint32(step)
    for width in (1, 2, 4, 8, 16):  # Reverse the bits, by swapping ever wider neighbours.
        low_halves = np.uint32((2**32 - 1) // (2**width + 1))
        bits = ((bits >> width) & low_halves) | ((bits & low_halves) << width)
    # The multipliers are even, so each bit of a product depends only on the bits below it.
    for multiplier in np.array([0x9E3779B8, 0x6A09E666, 0xBB67AE86, 0x3C6EF372], np.uint32):
        bits += multiplier + 1
        bits ^= bits * multiplier
    return bits


def noise_key(name: str) -> Array:
    """Returns two uint32s hashed from `name`, which give an array rounding noise of its own."""
    key = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")
    return jax.jit(workarounds.hide_constant_on_cpu)(key)  # Traced once, and not for each array.


@functools.partial(jax.jit, static_argnames="even")
def noise_seed(step: Step, even: bool = False) -> list[Array]:
    """Returns the two uint32s from which `element_noise` draws the noise of all arrays at a step.

    That noise is independent between steps and between any two elements. With `even`, each element
    instead goes through the values of `step_noise` in an order of its own. That is for 8-bit codes,
    where independent errors would let a slow average stray by a third. Its price is a bias of less
    than one code.
    """
    x = workarounds.compute_once_on_cpu(step_noise(step) if even else _hash(_step_as_uint32(step)))
    return [x, 2 * x] if even else [workarounds.compute_once_on_cpu(_hash(x)), x]


def element_noise(shape: tuple[int, ...], seed: list[Array], key: Array) -> Array:
    """Returns 32 uniform bits to round with for each element of an array of this shape.

    They are a linear function of the element's position, which is cheap.
    """
    start, stride = seed
    position = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(shape):
        position = position * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    # Factoring out `position` would cost a fifth more cycles, by the estimate of a TPU's compiler.
    return (stride * position + start) + ((key[0] | 1) * position + key[1])


def value_noise(x: Array) -> Array:
    """Returns 32 uniform bits for each element of the float32 `x`, from its value alone."""
    return _hash(lax.bitcast_convert_type(x, jnp.uint32))


def content_noise(x: Array, key: Array) -> Array:
    """Returns rounding noise for each element of `x`, for use where the step is not known.

    A hash of the values takes the step's place, so the noise changes whenever any element does.
    """
    hashes = value_noise(lax.stop_gradient(x).astype(jnp.float32))
    # The result is hashed, since noise that changed no element would be drawn again for ever.
    return _hash(element_noise(x.shape, noise_seed(jnp.sum(hashes, dtype=jnp.uint32)), key))


def _add_noise(x: Array, noise: Array, mantissa_bits: int) -> Array:
    """Returns the bit pattern of the float32 `x`, with noise added below its top `mantissa_bits`.

    Truncating the result to that many bits of mantissa rounds `x` without bias. A NaN is left
    alone.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(jnp.isnan(x), bits, bits + (noise >> (9 + mantissa_bits)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(x: Array, dtype: Any, noise: Array) -> Array:
    """Returns `x` in a narrow dtype, rounded up or down as the 32 uniform bits of `noise` say."""
    x, mantissa_bits = x.astype(jnp.float32), int(jnp.finfo(dtype).nmant)
    if jnp.dtype(dtype) == jnp.bfloat16:  # A bfloat16 is the upper half of a float32.
        upper_half = _add_noise(x, noise, mantissa_bits) >> 16
        return lax.bitcast_convert_type(upper_half.astype(jnp.uint16), dtype)
    # Subnormal numbers have the spacing of the least normal one. So a value in their range is
    # shifted by that number, rounded there, and shifted back.
    least_normal = float(jnp.finfo(dtype).tiny)
    shift = jnp.where(jnp.abs(x) < least_normal, jnp.copysign(least_normal, x), 0)
    dropped_bits = 23 - mantissa_bits
    bits = _add_noise(x + shift, noise, mantissa_bits) >> dropped_bits << dropped_bits
    return (lax.bitcast_convert_type(bits, jnp.float32) - shift).astype(dtype)


@round_to.defjvp
def _round_to_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiates the rounding as if it were a plain cast."""
    x, noise = primals
    return round_to(x, dtype, noise), tangents[0].astype(dtype)
