"""Questions about what a traced function does."""

from collections.abc import Iterator
from typing import Any

import jax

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
