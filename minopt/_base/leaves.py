"""The leaves of a user's tree: arrays, or some rows of one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import NUMERIC_TYPES, is_traced
from .checks import describe


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """What `rows` makes. It is checked where it meets its leaf, so that an error can name that."""

    ids: Any
    values: Any


def rows(ids: Any, values: Any) -> Rows:
    """A leaf's gradient that is zero but in some rows. Only those rows' weights and slots change.

    So a step's cost does not grow with the table. It works with every elementwise rule.

    Args:
        ids: integers, in any shape. Repeats add up. One below 0 or past the end is padding.
        values: the rows, in the shape `ids.shape + leaf.shape[1:]`.

    >>> opt_init, opt_update, get_params = minopt.sgd(1.0)
    >>> grads = minopt.rows(jnp.array([2, 2, -1]), jnp.array([1.0, 2.0, 9.0]))
    >>> print(get_params(opt_update(0, grads, opt_init(jnp.zeros(3)))))
    [ 0.  0. -3.]
    """
    if ids is None or values is None:
        raise TypeError("rows needs ids and values, got None")
    if isinstance(ids, list | tuple):
        ids = (jnp if any(map(is_traced, jax.tree.leaves(ids))) else np).array(ids)
    if isinstance(ids, int | np.integer | np.ndarray) and _loses_digits(ids):
        # JAX would wrap such an id around, onto a real row. It lies past the end of any table.
        ids = np.asarray(ids)
        ids = np.where(ids == ids.astype(np.int32), ids.astype(np.int32), -1)
    return Rows(ids, jnp.array(values) if isinstance(values, list | tuple) else values)


def is_rows(value: Any) -> bool:
    return isinstance(value, Rows)


def as_arrays(values: list[Any], paths: Any, what: str) -> list[Any]:
    """JAX arrays from leaves. `paths()` is called for the error alone."""
    for n, x in enumerate(values):
        if not isinstance(x, NUMERIC_TYPES) or (
            isinstance(x, np.ndarray) and x.dtype.kind in "OSU"
        ):
            raise TypeError(f"{what} {paths()[n]} must be an array, got {describe(x)}")
        if not _is_ready(x) and _loses_digits(x):
            raise ValueError(f"{what} {paths()[n]} needs 64-bit integers: set jax_enable_x64")
    return [x if _is_ready(x) else jnp.asarray(x) for x in values]


def _is_ready(x: Any) -> bool:
    return isinstance(x, jax.Array) or getattr(x, "dtype", None) == jax.dtypes.float0


def _loses_digits(x: Any) -> bool:
    """Whether JAX would wrap this integer around without a word."""
    x = np.asarray(x)
    return x.dtype.kind in "iu" and bool(np.any(x.astype(jnp.result_type(x)) != x))
