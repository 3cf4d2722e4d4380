"""Finds the place at which a traced function moves or combines the elements of its arrays.

Such a function is wrong on leaves that lie end to end in a buffer, and on one shard of a leaf. The
primitives that mix are listed, and not those that do not. So a primitive that a newer JAX adds
refuses no elementwise function. A test goes through `jax.lax`, and fails if one is missing here.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Literal

from .arrays import is_inexact, is_traced
from .jaxprs import FACTORIZATIONS

REDUCTIONS = {
    *("argmax", "argmin", "reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or"),
    *("reduce_prod", "reduce_sum", "reduce_xor"),
}
SUMS = {*REDUCTIONS, "concatenate", "dot_general"}  # What a sum over a whole tree is written with.
_PARTS = {"dynamic_slice", "slice", "split", "squeeze", "unstack"}
_ALWAYS_MIXING = {
    *("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "approx_top_k", "sort", "top_k"),
    *("conv_general_dilated", "dot_general", "ragged_dot_general", "scaled_dot", "fft"),
    *("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"),
    *("select_and_gather_add", "select_and_scatter_add", "pad", "rev", "tile", "transpose"),
    *("cholesky_update", "custom_linear_solve", "geqp3", "hessenberg", "householder_product"),
    *("lu_pivots_to_permutation", "ormqr", "schur", "symmetric_product", "tridiagonal"),
    *("dot_general_ext", "tridiagonal_solve", *FACTORIZATIONS),
}
# minopt's own functions, which unpack an array for an author's function and pack it again.
_OWN_CALLS = {"_concatenate", "_decode_8_bit", "_piece", "_piece_at_sum"}


def _equations_that_read(jaxpr: Any, sources: set[Any]) -> Iterator[tuple[Any, list[bool]]]:
    """Yields each equation, at any depth, that reads a value computed from these variables.

    With it comes a flag for each of its operands, which says whether that is such a value.
    """
    for equation in jaxpr.eqns:
        flags = [not isinstance(x, Literal) and x in sources for x in equation.invars]
        if not any(flags):
            continue
        sources.update(equation.outvars)
        if equation.primitive.name == "jit" and equation.params["name"] in _OWN_CALLS:
            continue
        yield equation, flags
        for value in jax.tree.leaves(equation.params):
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                # A branch's index and a loop's constants come first, so match from the end.
                pairs = zip(inner.invars[::-1], flags[::-1], strict=False)
                yield from _equations_that_read(inner, {x for x, flag in pairs if flag})


def _mixes(equation: Any, n: int, is_shard: bool) -> bool:
    """Returns whether an equation moves or combines the elements of its `n`th operand.

    An axis of length 1 may be one that the function has added itself, and holds nothing to mix. But
    in a shard, it may also be the axis that is split.
    """
    name, params, x = equation.primitive.name, equation.params, equation.invars[n].aval
    result_size = getattr(equation.outvars[0].aval, "size", 0) if equation.outvars else 0
    if name in REDUCTIONS:
        return (
            result_size < x.size or 0 < len(params.get("axes", params.get("dimensions"))) == x.ndim
        )
    if name in _PARTS:
        return n == 0 and (is_shard or result_size < x.size)
    if name.startswith(("dynamic_update_slice", "scatter")):
        return result_size == x.size
    if name == "gather":  # To look the elements up in a table is elementwise.
        return n == 0
    if name == "concatenate":
        return x.shape[params["dimension"]] > 1
    if name == "reshape":  # With `dimensions`, it transposes first.
        return params["dimensions"] is not None
    if name == "scan":  # The body sees a slice of what is scanned over.
        return params["jaxpr"].in_avals[n].shape != x.shape
    # A column that is broadcast against a row pairs each element with every other.
    is_paired = any(y.aval.size == x.size and y.aval.shape != x.shape for y in equation.invars)
    return name in _ALWAYS_MIXING or (is_paired and 1 < x.size**2 == result_size)


def mixing_primitives(
    closed_jaxpr: Any, is_source: Callable[[Any], Any], are_shards: bool = False
) -> Iterator[str]:
    """Yields the name of each primitive that mixes the elements of a function's chosen inputs.

    Those are the floats, passed or closed over, whose type `is_source`. An array of another size
    than theirs has an axis of the function's own, such as a stack of features, along which it may
    be mixed. For shards, which have many sizes, no such exception is made.
    """
    jaxpr = closed_jaxpr.jaxpr
    closed_over = zip(jaxpr.constvars, closed_jaxpr.consts, strict=True)
    inputs = [*jaxpr.invars, *(x for x, value in closed_over if is_traced(value))]
    sources = {x for x in inputs if is_inexact(x.aval.dtype) and is_source(x.aval)}
    sizes = {x.aval.size for x in sources}
    for equation, flags in _equations_that_read(jaxpr, sources):
        for n, x in enumerate(equation.invars):
            if (
                flags[n]
                and (are_shards or x.aval.size in sizes)
                and _mixes(equation, n, are_shards)
            ):
                yield equation.primitive.name
