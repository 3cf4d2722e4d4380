"""Questions about what a traced function does."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Literal

FACTORIZATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}


def equations(jaxpr: Any, platform: str | None = None) -> Iterator[Any]:
    """Yields every equation of a jaxpr, and of the jaxprs nested in it.

    With a `platform`, a `lax.platform_dependent` gives only the equations that run there.
    """
    for equation in getattr(getattr(jaxpr, "jaxpr", jaxpr), "eqns", ()):
        if platform and (platforms := equation.params.get("branches_platforms")):
            # The default branch has None in place of the names of its platforms.
            branches = zip(platforms, equation.params["branches"], strict=True)
            branch = next(x for names, x in branches if names is None or platform in names)
            yield from equations(branch, platform)
            continue
        yield equation
        for value in jax.tree.leaves(equation.params):
            yield from equations(value, platform)


def uses_any(jaxpr: Any, primitives: set[str], platform: str | None = None) -> bool:
    """Returns whether a jaxpr applies, at any depth, a primitive that has one of these names."""
    return any(equation.primitive.name in primitives for equation in equations(jaxpr, platform))


# What a value owes to the arguments: nothing, or its being the argument of this index plus
# something that owes nothing, or anything else.
Origin = int | None
_MIXED = -1
_COPIES = ("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint")
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}


def _either(*origins: Origin) -> Origin:
    """Returns the origin of a value that is any one of these."""
    return origins[0] if len(set(origins)) == 1 else _MIXED


def _origins_after_loop(params: dict[str, Any], inputs: list[Origin]) -> list[Origin]:
    """Returns the origins of the results of a `while` loop.

    It may run any number of times. So they are those of its carry if its body leaves these as they
    are and its condition owes nothing to the arguments, and otherwise they are mixed.
    """
    body_start = params["cond_nconsts"]
    carry = inputs[body_start + params["body_nconsts"] :]
    after = _origins_after_jaxpr(params["body_jaxpr"], inputs[body_start:])
    condition = _origins_after_jaxpr(params["cond_jaxpr"], inputs[:body_start] + carry)
    return carry if after == carry and condition == [None] else [_MIXED] * len(carry)


def _origins_after_equation(equation: Any, inputs: list[Origin]) -> list[Origin]:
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
        return list(map(_either, *(_origins_after_jaxpr(x, others) for x in params["branches"])))
    if name == "while":
        return _origins_after_loop(params, inputs)
    if name in _CALLS:
        return _origins_after_jaxpr(params[_CALLS[name]], inputs)
    return [_MIXED] * len(equation.outvars)


def _origins_after_jaxpr(closed: Any, inputs: list[Origin]) -> list[Origin]:
    """Returns the origins of a closed jaxpr's results, given those of its inputs."""
    origins = dict(zip(closed.jaxpr.invars, inputs, strict=True))

    def read(variables: list[Any]) -> list[Origin]:
        return [None if isinstance(x, Literal) else origins.get(x) for x in variables]

    for equation in closed.jaxpr.eqns:
        results = _origins_after_equation(equation, read(equation.invars))
        origins.update(zip(equation.outvars, results, strict=True))
    return read(closed.jaxpr.outvars)


def only_offsets(function: Callable[[Any], tuple[Any, Any]], tree: Any) -> bool:
    """Returns whether `function(tree)` is `(tree + a, b)`, where neither depends on `tree`."""
    own: list[Origin] = list(range(len(jax.tree.leaves(tree))))
    results = _origins_after_jaxpr(jax.make_jaxpr(function)(tree), own)
    return results == own + [None] * (len(results) - len(own))
