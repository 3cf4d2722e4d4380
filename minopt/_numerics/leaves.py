"""The leaves of a user's pytree: arrays, and gradients that name only some rows of an array."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from .arrays import NUMERIC_TYPES, is_key, is_traced
from .checks import describe


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A gradient that is zero except in the rows `ids`, as `rows` returns it.

    Its shapes are checked only when it is matched with its parameter, so that an error can name
    that parameter's path.
    """

    ids: Any  # Integers, which `rows` has sealed as `_SEALED` keys.
    values: Any

    def plain_ids(self) -> Any:
        """Returns the ids as integers."""
        if not is_key(self.ids):
            return self.ids
        return jax.random.key_data(self.ids)[..., 0].astype(jnp.int32)


def _draws_nothing(*_: Any) -> NoReturn:
    raise TypeError("the ids of rows(...) are no random keys")


# `jax.tree.map` would add or scale the ids along with the values. JAX moves keys as it moves any
# array, but refuses arithmetic on them, in an error that shows this tag.
_SEALED = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    **dict.fromkeys(("seed", "split", "random_bits", "fold_in"), _draws_nothing),
    name="minopt_row_ids",
    tag="ids of rows(...): compute with the values first, or concatenate",
)


@jax.jit
def _sealed(ids: Any) -> Any:
    """Returns integer ids as `_SEALED` keys. One beyond 32 bits is past the end of any table."""
    if ids.dtype.itemsize > 4:
        ids = jnp.where(ids == ids.astype(jnp.int32).astype(ids.dtype), ids.astype(jnp.int32), -1)
    data = ids.astype(jnp.int32).astype(jnp.uint32)[..., None]
    return jax.random.wrap_key_data(data, impl=_SEALED)


def rows(ids: Any, values: Any) -> Rows:
    """The gradient of a leaf, given as a few of its rows. All other rows count as absent.

    Only the weights and slots of those rows change, so a step's cost does not grow with the table.
    It works with every elementwise rule, and with a rule that `per_matrix` runs on each row.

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
    if isinstance(ids, int | np.integer | np.ndarray) and _overflows_in_jax(ids):
        # JAX would wrap such an id around, onto a real row. It lies past the end of any table.
        ids = np.asarray(ids)
        ids = np.where(ids == ids.astype(np.int32), ids.astype(np.int32), -1)
    if isinstance(ids, NUMERIC_TYPES) and jnp.issubdtype(jnp.result_type(ids), jnp.integer):
        ids = _sealed(ids)
    return Rows(ids, jnp.array(values) if isinstance(values, list | tuple) else values)


def is_rows(value: Any) -> bool:
    """Returns whether `value` is a `Rows`. It serves as `is_leaf` for a tree of gradients."""
    return isinstance(value, Rows)


def is_none(value: Any) -> bool:
    """Returns whether `value` is None. It serves as `is_leaf`, where None marks a leaf's place."""
    return value is None


def read_references(tree: Any) -> Any:
    """Returns the pytree with each `jax.Ref`, which NNX's Variables may hold, as its array."""
    reference = getattr(jax, "Ref", ())  # jax 0.7.0 has none.
    return jax.tree.map(lambda x: x[...] if isinstance(x, reference) else x, tree)


def as_arrays(values: list[Any], paths: Any, what: str) -> list[Any]:
    """Returns these leaves as JAX arrays, or raises an error that names the one at fault.

    `paths()` gives the leaves' paths, and is called only for an error. `what` comes before the path
    in the message, as in "the gradient of".
    """
    for n, x in enumerate(values):
        holds_no_numbers = isinstance(x, np.ndarray) and x.dtype.kind in "OSU"
        if holds_no_numbers or not isinstance(x, NUMERIC_TYPES):
            raise TypeError(f"{what} {paths()[n]} must be an array, got {describe(x)}")
        if not _needs_no_conversion(x) and _overflows_in_jax(x):
            raise ValueError(f"{what} {paths()[n]} needs 64-bit integers: set jax_enable_x64")
    return [x if _needs_no_conversion(x) else jnp.asarray(x) for x in values]


def _needs_no_conversion(x: Any) -> bool:
    """Returns whether `x` is a JAX array, or the `float0` NumPy gradient of an integer."""
    return isinstance(x, jax.Array) or getattr(x, "dtype", None) == jax.dtypes.float0


def _overflows_in_jax(x: Any) -> bool:
    """Returns whether `x` holds an integer that JAX would silently wrap around to 32 bits."""
    x = np.asarray(x)
    return x.dtype.kind in "iu" and bool(np.any(x.astype(jnp.result_type(x)) != x))
