"""Arrays stored in 16 or 8 bits, with unbiased rounding.

A 16-bit code is a bfloat16. An 8-bit code is a float with a 3-bit mantissa, whose exponent
counts from its block's largest. That scale is a power of two, so a change of scale rounds
nothing again. A block with no negative value needs no sign, and has twice the exponents:
a second moment then spans the square of its first moment's range.
"""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import is_explicitly_sharded, is_key, is_narrow, match_dtypes
from .rounding import add_noise, content_noise, element_noise, noise_key, round_to
from .types import Array, Step

BLOCK = 32  # Elements along the last axis that share a scale.
_SIGNED = 256  # The bit of a scale that says so. The bits below it are an exponent.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """Stands in a state for a float32 array. Pickles name this class."""

    codes: Array
    scales: Array | None = None

    @property
    def bits(self) -> int:
        return 16 if self.scales is None else 8


def is_coded(value: Any) -> bool:
    return isinstance(value, Coded)


def encode(x: Array, bits: int, noise: Any, twin: Array | None = None) -> Coded:
    """`noise` is 32 uniform bits for each element, or one value that rounds to the nearest.

    The scales are taken from `twin` if there is one: the same values, computed apart.
    """
    x = x.astype(jnp.float32)
    if bits == 16:
        return Coded(round_to(x, jnp.bfloat16, noise))
    return _to_blocks(x, _scales(x if twin is None else twin.astype(jnp.float32)), noise)


def encode_like(old: Any, new: Any, step: Step, place: str) -> Any:
    """Decoded values in the form that `old` is stored in, rounded without bias."""

    def one(old: Any, x: Any) -> Any:
        rounds = isinstance(old, jax.Array) and not is_key(old) and is_narrow(old.dtype)
        if not is_coded(old) and not (rounds and jnp.result_type(x) != old.dtype):
            return match_dtypes(x, old)
        key = noise_key(place)
        noise = content_noise(x, key) if step is None else element_noise(x.shape, step, key)
        return encode(x, old.bits, noise) if is_coded(old) else round_to(x, old.dtype, noise)

    return jax.tree.map(one, old, new, is_leaf=is_coded)


def decode_tree(tree: Any) -> Any:
    """`tree` with a float32 array in place of each `Coded`."""

    def decode(x: Any) -> Any:
        if not is_coded(x):
            return x
        return x.codes.astype(jnp.float32) if x.scales is None else _from_blocks(x.codes, x.scales)

    return jax.tree.map(decode, tree, is_leaf=is_coded)


def _format(scales: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """For each element: whether it has a sign, its code for infinity, and what code 0 means."""
    wide = jnp.broadcast_to(scales[..., None], (*scales.shape, BLOCK)).astype(jnp.int32)
    wide = wide.reshape(*shape[:-1], scales.shape[-1] * BLOCK)[..., : shape[-1]]
    signed = wide >= _SIGNED
    top = jnp.where(signed, 15, 31)  # As in IEEE's formats, this exponent is not finite.
    return signed, top << 3, jnp.maximum(wide % _SIGNED + 1 - top, 0) << 3


def _scales(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    if is_explicitly_sharded(x) and sharding.spec[-1] and sharding.shard_shape(x.shape)[-1] % BLOCK:
        raise ValueError(
            f"8-bit moments need whole blocks of {BLOCK} in each shard of the last axis, which "
            f"{jax.typeof(x)} lacks: shard another axis, or use moments=16"
        )
    return lax.platform_dependent(x, cpu=_scales_on_cpu, default=_scales_on_accelerator)


def _own_scales(x: Array) -> tuple[Array, Array]:
    """The exponent and the sign bit that each element would ask of its block."""
    # The exponent after rounding up. What is not finite must not cost its neighbours' range.
    exponents = (lax.bitcast_convert_type(jnp.abs(x), jnp.uint32) + (2**20 - 1)) >> 23
    exponents = jnp.where(jnp.isfinite(x), jnp.minimum(exponents, 254), 0).astype(jnp.uint16)
    return exponents, (x < 0).astype(jnp.uint16) * _SIGNED


def _scales_on_cpu(x: Array) -> Array:
    """One reduction of two operands. A short last block goes apart: padding would be stored."""

    def reduce(blocks: Array) -> Array:
        largest, signs = lax.reduce(
            _own_scales(blocks),
            (jnp.uint16(0), jnp.uint16(0)),
            lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1]),
            (x.ndim,),
        )
        return largest | signs

    count, rest = divmod(x.shape[-1], BLOCK)
    whole = x[..., : count * BLOCK].reshape(*x.shape[:-1], count, BLOCK)
    parts = [whole, x[..., None, -rest:]] if rest else [whole]
    return jnp.concatenate([reduce(blocks) for blocks in parts], -1)


def _scales_on_accelerator(x: Array) -> Array:
    """One padded operand, which a GPU fuses with all that computes it. A CPU is slow at this."""

    def joint(a: Array, b: Array) -> Array:
        return lax.max(a & (_SIGNED - 1), b & (_SIGNED - 1)) | ((a | b) & _SIGNED)

    own = jnp.bitwise_or(*_own_scales(x))
    if missing := -x.shape[-1] % BLOCK:
        own = jnp.pad(own, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    return lax.reduce(own.reshape(*x.shape[:-1], -1, BLOCK), jnp.uint16(0), joint, (x.ndim,))


@jax.custom_jvp
def _to_blocks(x: Array, scales: Array, noise: Array) -> Coded:
    signed, infinity, zero = _format(scales, x.shape)
    codes = (add_noise(jnp.abs(x), noise, 3) >> 20).astype(jnp.int32) - zero
    # Below the range, a first moment shrinks and a second one grows: steps only get smaller.
    least = ((x != 0) & ~signed).astype(jnp.int32)
    codes = jnp.where(x == 0, 0, jnp.clip(codes, least, infinity - 1))
    codes = jnp.where(jnp.isfinite(x), codes, infinity + jnp.isnan(x))
    return Coded(jnp.where(signed & (x < 0), codes + 128, codes).astype(jnp.uint8), scales)


@_to_blocks.defjvp
def _to_blocks_jvp(primals: Any, tangents: Any) -> tuple[Coded, Any]:
    warnings.warn(
        "8-bit moments cannot hold a derivative, so later steps take them for constants. Use "
        "compact(moments=16) to differentiate through training",
        stacklevel=1,
    )
    coded = _to_blocks(*primals)
    return coded, jax.tree.map(lambda x: jnp.zeros(x.shape, jax.dtypes.float0), coded)


@jax.jit  # Traced once for each shape.
def _from_blocks(codes: Array, scales: Array) -> Array:
    signed, infinity, zero = _format(scales, codes.shape)
    negative = signed & (codes >= 128)
    size = codes.astype(jnp.int32) - jnp.where(negative, 128, 0)
    x = lax.bitcast_convert_type(jnp.where(size == 0, 0, size + zero) << 20, jnp.float32)
    x = jnp.where(size < infinity, x, jnp.where(size == infinity, jnp.inf, jnp.nan))
    return jnp.where(negative, -x, x)
