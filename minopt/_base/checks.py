"""Checks of arguments. A traced value has its type checked, but not its range."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import NUMERIC_TYPES, is_key, is_traced
from .types import Step


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray | jax.Array):
        return f"an array of type {value.dtype}{list(value.shape)}"
    if value is None or isinstance(value, int | float | complex | str | np.generic):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def is_real(value: Any) -> bool:
    """Whether this is a real number or an array of them."""
    if not isinstance(value, NUMERIC_TYPES):
        return False
    dtype = getattr(value, "dtype", type(value))
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _checker(expected: str, test: Callable[[float], bool]) -> Callable[..., None]:
    def check(**arguments: Any) -> None:
        for name, value in arguments.items():
            if type(value) is float and test(value):  # A schedule's value, at every step.
                continue
            if not is_real(value) or np.ndim(value) != 0:
                raise TypeError(f"{name} must be {expected}, got {describe(value)}")
            if not is_traced(value) and not test(float(value)):
                raise ValueError(f"{name} must be {expected}, got {value}")

    return check


check_number = _checker("a number", lambda x: not math.isnan(x))
check_fraction = _checker("a number in [0, 1)", lambda x: 0 <= x < 1)
check_nonnegative = _checker("a number, 0 or more", lambda x: x >= 0)
check_positive = _checker("a number above 0", lambda x: x > 0)
check_count = _checker("a whole number, 1 or more", lambda x: x >= 1 and x % 1 == 0)


def as_python_scalar(value: Any) -> Any:
    """A Python value in place of a NumPy scalar or of an array with no axes."""
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array) and not is_traced(value)
    return value.item() if is_array and value.ndim == 0 else value


def as_count(**argument: Any) -> Any:
    """An `int` for 2.0 too, as a config may have it."""
    check_count(**argument)
    [value] = argument.values()
    return value if is_traced(value) else int(value)


def as_flag(**argument: Any) -> bool:
    [(name, value)] = argument.items()
    value = as_python_scalar(value)
    if not isinstance(value, int | float) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)


def as_dtype_name(**argument: Any) -> str:
    [(name, dtype)] = argument.items()
    with contextlib.suppress(TypeError, SyntaxError):
        if jnp.issubdtype(np.dtype(dtype), np.inexact):
            return np.dtype(dtype).name
    raise TypeError(f"{name} must be a floating-point dtype, got {dtype!r}")


def as_seed(**argument: Any) -> Any:
    [(name, value)] = argument.items()
    value, expected = (
        value if is_key(value) else as_python_scalar(value),
        "a whole number in [0, 2³²)",
    )
    if is_traced(value) and value.shape == () and jnp.issubdtype(value.dtype, jnp.integer):
        return value
    if type(value) not in (int, float):
        raise TypeError(f"{name} must be {expected}, got {describe(value)}")
    if value % 1 or not 0 <= value < 2**32:
        raise ValueError(f"{name} must be {expected}, got {value}")
    return int(value)


def check_callable(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not callable(value):
            raise TypeError(f"{name} must be a function, got {describe(value)}")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns a function's signature, even if an annotation names something that is not defined.

    From Python 3.14 on, `inspect.signature` evaluates the annotations, and by default it fails
    on a name that was imported only under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def as_triple(name: str, value: Any) -> Any:
    functions = tuple(value) if isinstance(value, Iterable) else ()
    if len(functions) != 3:
        raise TypeError(
            f"{name} must be three functions, (init, update, get_params), got {describe(value)}"
        )
    return functions


def as_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value)
    if isinstance(value, str) or len({n for n in names if isinstance(n, str)}) < len(names):
        raise ValueError(f"{name} must be a tuple of distinct names, got {value!r}")
    return names


def as_scalar(name: str, value: Any) -> Any:
    """A Python number or a JAX scalar, from anything that holds one real number."""
    if not is_real(value) or np.size(value) != 1:
        raise TypeError(f"{name} must be one real number, got {describe(value)}")
    return value.reshape(()) if isinstance(value, jax.Array) else np.asarray(value).item()


def widen_step(i: Step) -> Step:
    """The step in a type that has room for arithmetic."""
    if type(i) is int:
        return i
    if isinstance(i, np.generic):
        return i.item()
    if isinstance(i, jax.Array | np.ndarray) and i.dtype.itemsize < 4:
        return i.astype("int32" if jnp.issubdtype(i.dtype, jnp.integer) else "float32")
    return i


def as_step(i: Step) -> Step:
    """The first argument of an update, as None, a Python number or a JAX scalar."""
    if i is None or (type(i) is int and i >= 0):
        return i
    i = widen_step(as_scalar("the step i in opt_update(i, grads, state)", i))
    if not is_traced(i) and not float(i) >= 0:
        raise ValueError(f"the step i must be 0 or more, got {i}")
    return i


def require_step(i: Step) -> None:
    if i is None:
        raise TypeError("the step i is None, but this optimizer or schedule reads it")


def step_as_float(i: Step) -> Any:
    """The step as a weakly typed float: it neither overflows nor promotes weights."""
    if type(i) is int:  # Without jit, a schedule comes here at every step.
        return float(i)
    require_step(i)
    with jax.numpy_dtype_promotion("standard"):
        return widen_step(i) + 0.0
