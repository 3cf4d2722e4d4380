"""Checks of users' arguments. A traced value has its type checked, but not its range.

A `check_*` function only raises, and an `as_*` function also returns the value in a standard form.
Many take the value as a keyword, such as `check_positive(eps=eps)`, to name it in the error.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import NUMERIC_TYPES, is_traced
from .types import Step


def describe(value: Any) -> str:
    """Returns a short description of `value` for an error message, without an array's contents."""
    if isinstance(value, np.ndarray | jax.Array):
        return f"an array of type {value.dtype}{list(value.shape)}"
    if value is None or isinstance(value, int | float | complex | str | np.generic):
        return repr(value)
    if hasattr(value, "_recipe"):  # A schedule or its like, which prints as the call that made it.
        return repr(value)
    return f"a value of type {type(value).__name__}"


def is_real(value: Any) -> bool:
    """Returns whether `value` is an integer or a real float, or an array of them. A bool is not."""
    if not isinstance(value, NUMERIC_TYPES):
        return False
    dtype = getattr(value, "dtype", type(value))
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _make_number_check(expected: str, test: Callable[[float], bool]) -> Callable[..., None]:
    """Returns a function that checks that each keyword argument is a real scalar passing `test`.

    That function raises a `TypeError` for anything but a real scalar, and a `ValueError` if `test`
    fails. Both say that the argument must be `expected`. A tracer is not given to `test`.
    """

    def check(**arguments: Any) -> None:
        for name, value in arguments.items():
            # A fast path, since a schedule's value is checked at every step.
            if type(value) is float and test(value):
                continue
            if not is_real(value) or np.ndim(value) != 0:
                raise TypeError(f"{name} must be {expected}, got {describe(value)}")
            if not is_traced(value) and not test(float(value)):
                raise ValueError(f"{name} must be {expected}, got {value}")

    return check


check_number = _make_number_check("a number", lambda x: not math.isnan(x))
check_finite = _make_number_check("a finite number", math.isfinite)
check_fraction = _make_number_check("a number in [0, 1)", lambda x: 0 <= x < 1)
check_nonnegative = _make_number_check("a number, 0 or more", lambda x: x >= 0)
check_positive = _make_number_check("a number above 0", lambda x: x > 0)
check_count = _make_number_check("a whole number, 1 or more", lambda x: x >= 1 and x % 1 == 0)


def as_python_scalar(value: Any) -> Any:
    """Returns a NumPy scalar or a concrete 0-d array as a Python value, and all else unchanged."""
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array) and not is_traced(value)
    return value.item() if is_array and value.ndim == 0 else value


def as_count(**argument: Any) -> Any:
    """Returns the one keyword argument, a whole number of 1 or more, as an `int` or a tracer.

    A float such as 2.0 is accepted, since a config may hold one.
    """
    check_count(**argument)
    [value] = argument.values()
    return value if is_traced(value) else int(value)


def as_flag(**argument: Any) -> bool:
    """Returns the one keyword argument as a `bool`. It must be True, False, 0 or 1."""
    [(name, value)] = argument.items()
    value = as_python_scalar(value)
    if not isinstance(value, int | float) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)


def as_dtype_name(**argument: Any) -> str:
    """Returns the name of the real or complex floating-point dtype in the one keyword argument.

    The caller handles None first, since NumPy would take it for float64.
    """
    [(name, dtype)] = argument.items()
    with contextlib.suppress(TypeError, SyntaxError):
        if jnp.issubdtype(np.dtype(dtype), np.inexact):
            return np.dtype(dtype).name
    raise TypeError(f"{name} must be a floating-point dtype, got {dtype!r}")


def as_seed(**argument: Any) -> Any:
    """Returns the one keyword argument as an `int` in [0, 2³²), or as a traced integer scalar."""
    expected = "a whole number in [0, 2³²)"
    check = _make_number_check(expected, lambda x: 0 <= x < 2**32 and x % 1 == 0)
    check(**argument)
    [(name, value)] = argument.items()
    if is_traced(value) and not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be {expected}, got {describe(value)}")
    return value if is_traced(value) else int(value)


def check_callable(**arguments: Any) -> None:
    """Raises a `TypeError` that names the first keyword argument that is not callable."""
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
    """Returns `value` as a tuple `(init, update, get_params)`. Only its length is checked."""
    functions = tuple(value) if isinstance(value, Iterable) else ()
    if len(functions) != 3:
        raise TypeError(
            f"{name} must be three functions, (init, update, get_params), got {describe(value)}"
        )
    return functions


def as_names(name: str, value: Any) -> tuple[str, ...]:
    """Returns `value` as a tuple, after checking that it is a collection of distinct strings."""
    names = tuple(value)
    if isinstance(value, str) or len({n for n in names if isinstance(n, str)}) < len(names):
        raise ValueError(f"{name} must be a tuple of distinct names, got {value!r}")
    return names


def as_scalar(name: str, value: Any) -> Any:
    """Returns a value that holds one real number as a Python number, or as a 0-d JAX array.

    A JAX array stays one. Anything that is not real, or has another size than 1, is a `TypeError`.
    """
    if not is_real(value) or np.size(value) != 1:
        advice = ". Swap the state and the step" if hasattr(value, "tree_def") else ""
        raise TypeError(f"{name} must be one real number, got {describe(value)}{advice}")
    return value.reshape(()) if isinstance(value, jax.Array) else np.asarray(value).item()


def widen_step(i: Step) -> Step:
    """Returns the step `i` in a type that arithmetic will not readily overflow.

    A NumPy scalar becomes a Python number, and an array of fewer than 32 bits gets 32.
    """
    if type(i) is int:
        return i
    if isinstance(i, np.generic):
        return i.item()
    if isinstance(i, jax.Array | np.ndarray) and i.dtype.itemsize < 4:
        return i.astype("int32" if jnp.issubdtype(i.dtype, jnp.integer) else "float32")
    return i


def as_step(i: Step) -> Step:
    """Returns the `i` of `opt_update`, checked, as None, a Python number or a JAX scalar."""
    if i is None or (type(i) is int and i >= 0):
        return i
    i = widen_step(as_scalar("the step i in opt_update(i, grads, state)", i))
    if not is_traced(i) and not float(i) >= 0:
        raise ValueError(f"the step i must be 0 or more, got {i}")
    return i


def as_whole_step(step: Step) -> Step:
    """Returns a step that is to be stored as an int32, as a Python int or as a tracer."""
    step = as_scalar("step", step)
    if is_traced(step):
        return step
    if not (0 <= (step := as_python_scalar(step)) < 2**31 and step % 1 == 0):
        raise ValueError(f"step must be a whole number in [0, 2³¹), got {step}")
    return int(step)


def step_as_int32(i: Step) -> Step:
    """Returns the step's whole part, as a Python int or an int32. One that is too large is cut."""
    largest = 2**31 - 128  # The largest int32 that a float32 has too.
    if isinstance(i, jax.Array):
        return jnp.minimum(widen_step(i), largest).astype(jnp.int32)
    return int(min(i, largest))


def require_step(i: Step) -> None:
    """Raises a `TypeError` if the step is None, which is allowed only where nothing reads it."""
    if i is None:
        raise TypeError("i is None, but a schedule reads it, or a rule with reads_count=False")


def step_as_float(i: Step) -> Any:
    """Returns the step as a float, so that arithmetic on it cannot overflow an integer.

    An integer step gives a weakly typed float, which does not promote the weights' dtype.
    """
    if type(i) is int:  # Without jit, a schedule comes here at every step.
        return float(i)
    require_step(i)
    with jax.numpy_dtype_promotion("standard"):
        return widen_step(i) + 0.0
