"""A cheap imitation of an accelerator's arithmetic, which needs no CUDA package.

It runs a function on the CPU with three changes. Each `lax.platform_dependent` takes the
accelerator's side. A float32 that is narrowed and widened again keeps all its digits, as under
`xla_allow_excess_precision`. And the operands of a float32 product are rounded.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

MANTISSA_BITS = {"cuda": 10, "tpu": 7}
# The primitives that a compiler inlines, and the parameter that holds the body of each.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
CALLS["custom_vmap_call"] = "call"
# A compiler moves casts across these.
MOVES = {"broadcast_in_dim", "concatenate", "copy", "reshape", "slice", "squeeze", "transpose"}


class Value(NamedTuple):
    array: Any
    before_narrowing: Any = None

    @property
    def wide(self):
        if self.before_narrowing is None:
            return self.array.astype(jnp.float32)
        return self.before_narrowing


def _is_half(dtype):
    return dtype in (jnp.bfloat16, jnp.float16)


def _imitated(platform, closed):
    """The body of a branch or a loop, traced again with the changes. No cast vanishes across it."""

    def run(*arrays):
        return [x.array for x in _evaluate(platform, closed, list(map(Value, arrays)))]

    return jax.make_jaxpr(run)(*closed.in_avals)


def _apply(platform, equation, values):
    name, params, arrays = equation.primitive.name, equation.params, [x.array for x in values]
    if name in CALLS:
        return _evaluate(platform, params[CALLS[name]], values)
    if sides := params.get("branches_platforms"):
        side = next(n for n, names in enumerate(sides) if names is None or platform in names)
        return _evaluate(platform, params["branches"][side], values[1:])
    if name == "convert_element_type":
        if params["new_dtype"] == jnp.float32 and values[0].before_narrowing is not None:
            return [Value(values[0].wide)]
        if _is_half(params["new_dtype"]) and equation.invars[0].aval.dtype == jnp.float32:
            return [Value(equation.primitive.bind(*arrays, **params), arrays[0])]
    if name in MOVES and any(x.before_narrowing is not None for x in values):
        move = functools.partial(equation.primitive.bind, **params)
        return [Value(move(*arrays), move(*(x.wide for x in values)))]
    if name == "dot_general" and params["precision"] is None:
        bits = MANTISSA_BITS[platform]
        arrays = [lax.reduce_precision(x, 8, bits) if x.dtype == "float32" else x for x in arrays]
    if name in ("cond", "scan", "while"):
        params = params | {
            key: jax.tree.map(functools.partial(_imitated, platform), bodies)
            for key, bodies in params.items()
            if key == "branches" or isinstance(bodies, ClosedJaxpr)
        }
    results = equation.primitive.bind(*arrays, **params)
    return list(map(Value, results if equation.primitive.multiple_results else [results]))


def _evaluate(platform, closed, values):
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, map(Value, closed.consts), strict=True))
    known |= zip(jaxpr.invars, values, strict=True)

    def read(var):
        return Value(jnp.asarray(var.val, var.aval.dtype)) if type(var) is Literal else known[var]

    for equation in jaxpr.eqns:
        results = _apply(platform, equation, list(map(read, equation.invars)))
        known |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def jit(function, platform="cuda"):
    """As `jax.jit(function)`, for arguments that are trees of arrays."""

    def run(*arguments):
        closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        values = _evaluate(platform, closed, list(map(Value, jax.tree.leaves(arguments))))
        return jax.tree.structure(results).unflatten(x.array for x in values)

    return jax.jit(run)
