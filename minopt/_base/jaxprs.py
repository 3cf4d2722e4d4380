"""Questions about what a traced function does."""

from collections.abc import Iterator
from typing import Any

import jax

FACTORIZATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}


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
