"""Questions about what a traced function does."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Literal

FACTORIZATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}
# The primitives whose result for one element depends on other elements.
_MIXING_PRIMITIVES = {
    *("argmax", "argmin", "reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or"),
    *("reduce_prod", "reduce_sum", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"),
    *("approx_top_k", "sort", "top_k", "conv_general_dilated", "dot_general", "fft", "rev"),
}


def equations(jaxpr: Any, platform: str | None = None) -> Iterator[Any]:
    """Yields every equation of a jaxpr, and of the jaxprs nested in it.

    With a `platform`, a `lax.platform_dependent` gives only the equations that run there.
    """
    for equation in getattr(getattr(jaxpr, "jaxpr", jaxpr), "eqns", ()):
        if platform and (platforms := equation.params.get("branches_platforms")):
            # The default branch has None in place of the names of its platforms.
            branch = next(
                n for n, names in enumerate(platforms) if names is None or platform in names
            )
            yield from equations(equation.params["branches"][branch], platform)
            continue
        yield equation
        for value in jax.tree.leaves(equation.params):
            yield from equations(value, platform)


def uses_any(jaxpr: Any, primitives: set[str], platform: str | None = None) -> bool:
    """Returns whether a jaxpr applies, at any depth, a primitive that has one of these names."""
    return any(equation.primitive.name in primitives for equation in equations(jaxpr, platform))


def mixes_elements(equation: Any, size: int) -> bool:
    """Returns whether a jaxpr's equation reduces, sorts or contracts an array of this size."""
    name = equation.primitive.name
    if name not in _MIXING_PRIMITIVES or all(x.aval.size != size for x in equation.invars):
        return False
    # Over all elements of a shard, even if it has only one, but not over an added axis of length 1.
    if name.startswith("reduce"):
        axes = equation.params.get("axes", equation.params.get("dimensions"))
        return equation.outvars[0].aval.size < size or 0 < len(axes) == equation.invars[0].aval.ndim
    return True


# What a value owes to the arguments: nothing, or its being the argument of this index plus
# something that owes nothing, or anything else.
Origin = int | None
_MIXED = -1
_COPIES = ("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint")
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}


def _either(*origins: Origin) -> Origin:
    """Returns the origin of a value that is any one of these."""
    return origins[0] if len(set(origins)) == 1 else _MIXED


def _through_loop(params: dict[str, Any], inputs: list[Origin]) -> list[Origin]:
    """Returns the origins of the results of a `while` loop, whose body must keep those."""
    body_start = params["cond_nconsts"]
    carry = inputs[body_start + params["body_nconsts"] :]
    after = _through_jaxpr(params["body_jaxpr"], inputs[body_start:])
    condition = _through_jaxpr(params["cond_jaxpr"], inputs[:body_start] + carry)
    return carry if after == carry and condition == [None] else [_MIXED] * len(carry)


def _through_equation(equation: Any, inputs: list[Origin]) -> list[Origin]:
    """Returns the origins of an equation's results, given those of its inputs."""
    name, params = equation.primitive.name, equation.params
    if all(origin is None for origin in inputs):
        return [None] * len(equation.outvars)
    first, *others = inputs
    if name in _COPIES or name == "optimization_barrier":
        return inputs
    if name in ("add", "sub") and others == [None]:
        return [first]
    if name in ("add", "select_n") and first is None:
        return [_either(*others)]
    if name == "cond" and first is None:
        return list(map(_either, *(_through_jaxpr(x, others) for x in params["branches"])))
    if name == "while":
        return _through_loop(params, inputs)
    if name in _CALLS:
        return _through_jaxpr(params[_CALLS[name]], inputs)
    return [_MIXED] * len(equation.outvars)


def _through_jaxpr(closed: Any, inputs: list[Origin]) -> list[Origin]:
    """Returns the origins of a closed jaxpr's results, given those of its inputs."""
    origins = dict(zip(closed.jaxpr.invars, inputs, strict=True))

    def read(variables: list[Any]) -> list[Origin]:
        return [None if isinstance(x, Literal) else origins.get(x) for x in variables]

    for equation in closed.jaxpr.eqns:
        results = _through_equation(equation, read(equation.invars))
        origins.update(zip(equation.outvars, results, strict=True))
    return read(closed.jaxpr.outvars)


def only_offsets(function: Callable[[Any], tuple[Any, Any]], tree: Any) -> bool:
    """Returns whether `function(tree)` is `(tree + a, b)`, where neither depends on `tree`."""
    own: list[Origin] = list(range(len(jax.tree.leaves(tree))))
    results = _through_jaxpr(jax.make_jaxpr(function)(tree), own)
    return results == own + [None] * (len(results) - len(own))
