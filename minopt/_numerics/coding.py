"""Arrays stored in 16 or 8 bits, with unbiased rounding.

A 16-bit code is a bfloat16. An 8-bit code is a float with a 3-bit mantissa, whose exponent is
relative to the largest exponent in its block of 32 elements. That scale is a power of two, so
values are not rounded again when it changes. A block with no negative value needs no sign bit, and
so has twice as many exponents. A second moment then spans the square of the range of its first
moment.
"""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import is_explicitly_sharded, is_key, is_narrow, match_dtypes, reduce_each
from .rounding import content_noise, element_noise, noise_key, noise_seed, round_to
from .types import Array, Step

BLOCK = 32  # Elements along the last axis that share a scale.
# A scale's low 8 bits are its block's largest float32 exponent. This bit, just above them, is set
# if the block has a negative value.
_SIGNED = 256


@dataclasses.dataclass(frozen=True)
class Coded:
    """A float32 array of a state, stored in 16 or 8 bits. Pickles name this class.

    `codes` has the array's shape. With 8 bits, `scales` has an entry for each block of the last
    axis, and with 16 it is None.
    """

    codes: Array
    scales: Array | None = None
    # Set by JAX's functions on pytrees, which may put None in a leaf.
    known_bits: int | None = None

    @property
    def bits(self) -> int:
        """Returns how many bits each code has."""
        return self.known_bits or (16 if self.scales is None else 8)


def _flatten_coded(x: Coded) -> tuple[list[Any], int]:
    """Gives 16 bits no key "scales", so that Orbax refuses to restore one width as the other."""
    names = ("codes", "scales") if x.bits == 8 else ("codes",)
    return [(jax.tree_util.GetAttrKey(name), getattr(x, name)) for name in names], x.bits


def _unflatten_coded(bits: int, arrays: Any) -> Coded:
    return Coded(arrays[0], arrays[1] if bits == 8 else None, bits)


jax.tree_util.register_pytree_with_keys(Coded, _flatten_coded, _unflatten_coded)


def is_coded(value: Any) -> bool:
    """Returns whether `value` is a `Coded`. It serves as `is_leaf` for the trees of a state."""
    return isinstance(value, Coded)


def encode(x: Array, bits: int, noise: Any, twin: Array | None = None) -> Coded:
    """Returns `x` stored in 16 or 8 bits.

    `noise` decides which way each element is rounded. It is 32 uniform bits for each element, or
    `rounding.NEAREST`. If there is a `twin`, the scales are taken from it. It holds the values of
    `x`, computed a second time, so that XLA need not store `x` while it finds the scales.
    """
    x = x.astype(jnp.float32)
    if bits == 16:
        return Coded(round_to(x, jnp.bfloat16, noise))
    scales = _block_scales(x if twin is None else twin.astype(jnp.float32))
    return _encode_8_bit(x, scales, noise)


def encode_like(old: Any, new: Any, step: Step, noise_name: str) -> Any:
    """Returns the pytree `new` with each leaf stored as the same leaf of `old` is.

    That is as a `Coded` of the same width, or as an array of the same dtype. Rounding is unbiased.
    Its noise depends on `noise_name` and on the step, or on the values if the step is None.
    """

    def encode_leaf(old: Any, x: Any) -> Any:
        is_narrow_array = isinstance(old, jax.Array) and not is_key(old) and is_narrow(old.dtype)
        if not is_coded(old) and not (is_narrow_array and jnp.result_type(x) != old.dtype):
            return match_dtypes(x, old)
        key, seed = noise_key(noise_name), None if step is None else noise_seed(step)
        noise = content_noise(x, key) if seed is None else element_noise(x.shape, seed, key)
        return encode(x, old.bits, noise) if is_coded(old) else round_to(x, old.dtype, noise)

    return jax.tree.map(encode_leaf, old, new, is_leaf=is_coded)


def decode_tree(tree: Any) -> Any:
    """Returns `tree` with a float32 array in place of each `Coded`."""

    def decode(x: Any) -> Any:
        if not is_coded(x):
            return x
        if x.scales is not None:
            return _decode_8_bit(x.codes, x.scales)
        if x.codes.dtype == jnp.uint8:
            raise TypeError(
                "16-bit moments were restored as 8-bit ones: restore them into the optimizer that "
                "saved them, and then use carry_over"
            )
        return x.codes.astype(jnp.float32)

    return jax.tree.map(decode, tree, is_leaf=is_coded)


# XLA copies the operations below into several kernels for each leaf, and its time to compile grows
# with their number. So they work on bits, and avoid `%` and `jnp.where`, which expand to several.


def _code_format(scales: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Returns `(mask, infinity, offset)`: how to read each 8-bit code of an array of `shape`.

    `mask` has the bits of a code's magnitude: 127 if its top bit is a sign, and else 255.
    `infinity` is the magnitude that stands for infinity, and larger ones are NaN, as in IEEE's
    formats. Adding `offset` to a smaller one gives the exponent and top 3 mantissa bits of a
    float32.
    """
    per_element = jnp.broadcast_to(scales[..., None], (*scales.shape, BLOCK)).astype(jnp.int32)
    per_element = per_element.reshape(*shape[:-1], scales.shape[-1] * BLOCK)[..., : shape[-1]]
    mask = 255 >> (per_element >> 8)  # The ninth bit is `_SIGNED`.
    infinity = mask & -8
    return mask, infinity, jnp.maximum((per_element & 255) * 8 + 8 - infinity, 0)


def _block_scales(x: Array) -> Array:
    """Returns the scale of each block along the last axis: its largest exponent, and `_SIGNED`.

    A scale is a uint16. It is an error if an explicit sharding would cut a block in two.
    """
    sharding = jax.typeof(x).sharding
    if is_explicitly_sharded(x) and sharding.spec[-1] and sharding.shard_shape(x.shape)[-1] % BLOCK:
        raise ValueError(
            f"8-bit moments need whole blocks of {BLOCK} in each shard of the last axis, which "
            f"{jax.typeof(x)} lacks: shard another axis, or use moments=16"
        )
    return lax.platform_dependent(x, cpu=_block_scales_on_cpu, default=_block_scales_on_accelerator)


def _element_scales(x: Array) -> list[Array]:
    """Returns the exponent and the `_SIGNED` bit that each element needs of its block's scale."""
    # The exponent is taken after rounding up. An infinity or a NaN counts as 0, or the finite
    # elements of its block would fall below the range of the codes.
    exponents = (lax.bitcast_convert_type(jnp.abs(x), jnp.uint32) + (2**20 - 1)) >> 23
    exponents = jnp.where(jnp.isfinite(x), jnp.minimum(exponents, 254), 0).astype(jnp.uint16)
    return [exponents, (x < 0).astype(jnp.uint16) * _SIGNED]


def _block_scales_on_cpu(x: Array) -> Array:
    """Returns each block's largest exponent and `_SIGNED` flag as a uint16, quickly on a CPU.

    The reduction takes exponents and signs as two operands. A short last block is reduced
    separately, since a CPU would store a padded copy of `x`.
    """
    num_full, remainder = divmod(x.shape[-1], BLOCK)
    full_blocks = x[..., : num_full * BLOCK].reshape(*x.shape[:-1], num_full, BLOCK)
    groups = [full_blocks, x[..., None, -remainder:]] if remainder else [full_blocks]
    maxima = [reduce_each(lax.max, _element_scales(blocks), x.ndim) for blocks in groups]
    return jnp.concatenate([exponents | signs for exponents, signs in maxima], -1)


def _block_scales_on_accelerator(x: Array) -> Array:
    """Returns each block's largest exponent and `_SIGNED` flag as a uint16, quickly on a GPU.

    The reduction has one operand, which is padded to full blocks. A GPU fuses it with the
    operations that compute `x`, but a CPU is slow at it.
    """

    def merge_scales(a: Array, b: Array) -> Array:
        return lax.max(a & (_SIGNED - 1), b & (_SIGNED - 1)) | ((a | b) & _SIGNED)

    scales = jnp.bitwise_or(*_element_scales(x))
    if padding := -x.shape[-1] % BLOCK:
        scales = jnp.pad(scales, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    blocks = scales.reshape(*x.shape[:-1], -1, BLOCK)
    return lax.reduce(blocks, jnp.uint16(0), merge_scales, (x.ndim,))


@jax.custom_jvp
def _encode_8_bit(x: Array, scales: Array, noise: Array) -> Coded:
    """Returns the float32 `x` as 8-bit codes for these block scales, rounded as `noise` says."""
    mask, infinity, offset = _code_format(scales, x.shape)
    noisy_bits = lax.bitcast_convert_type(jnp.abs(x), jnp.uint32) + (noise >> 12)
    codes = (noisy_bits >> 20).astype(jnp.int32) - offset
    # A value below the range becomes 0 in a signed block, as of a first moment, and the least
    # positive code in an unsigned one, as of a second moment. Both can only shorten a step.
    codes = lax.select(x == 0, jnp.zeros_like(codes), lax.clamp(mask >> 7, codes, infinity - 1))
    codes = lax.select(lax.is_finite(x), codes, infinity + (x != x).astype(jnp.int32))
    return Coded(lax.select(x < 0, codes | (mask ^ 255), codes).astype(jnp.uint8), scales)


@_encode_8_bit.defjvp
def _encode_8_bit_jvp(primals: Any, tangents: Any) -> NoReturn:
    """Raises, since integer codes would drop the derivative, and later steps would not know."""
    raise TypeError(
        "8-bit moments cannot hold a derivative: use compact(moments=16) to differentiate through "
        "training"
    )


@jax.jit  # Traced once for each shape.
def _decode_8_bit(codes: Array, scales: Array) -> Array:
    """Returns the float32 values that these 8-bit codes and their block scales stand for."""
    mask, infinity, offset = _code_format(scales, codes.shape)
    codes = codes.astype(jnp.int32)
    magnitude = codes & mask
    finite = lax.select(magnitude == 0, magnitude, magnitude + offset)
    # The top 12 bits of a float32 are 0x7F8 for infinity, and 0x7FC for NaN.
    not_finite = 0x7F8 + 4 * (magnitude > infinity).astype(jnp.int32)
    top_bits = lax.select(magnitude < infinity, finite, not_finite) | ((codes ^ magnitude) << 4)
    return lax.bitcast_convert_type(top_bits << 20, jnp.float32)
