"""What a hyperparameter may be, and the kinds of argument that makers declare."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .._base import checks
from .._base.arrays import is_traced
from .._base.checks import describe, is_real
from .._base.paths import is_function
from .._base.types import Scalar, Step
from .recipe import Kind, RecipeValue, same_value


class Factors(NamedTuple):
    """Any hyperparameter, as a product."""

    numbers: tuple[Scalar, ...] = ()
    schedules: tuple[Callable[[Step], Scalar], ...] = ()
    adjustables: tuple[tuple[str, Scalar], ...] = ()  # Each name with its first value.
    trees: tuple[Any, ...] = ()
    givens: tuple[str, ...] = ()


class Product(RecipeValue):
    """What `per_leaf`, `adjustable`, `given` and `product` make."""

    def __call__(self, i: Step) -> Scalar:
        """Numbers and schedules multiply to a schedule, which can be nested or plotted."""
        self.require_schedule()
        return math.prod([*self._built.numbers, *(f(i) for f in self._built.schedules)])

    def require_schedule(self) -> None:
        if self._built.adjustables or self._built.trees or self._built.givens:
            raise TypeError(
                f"{self!r} is no function of the step. Give it to a rule directly or in a "
                "product; a rule of your own needs an annotation such as kit.Number to take it"
            )


def factors_of(value: Any) -> Factors:
    if isinstance(value, Product):
        return value._built
    return Factors(schedules=(value,)) if callable(value) else Factors((value,))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparam(Kind):
    """A real number that may change from step to step, and perhaps from leaf to leaf."""

    check: Callable[..., Any] = checks.check_number
    varies_by: Literal["step", "leaf", "element"] | None = None  # None is the decorator's choice.
    # Even a Python number is an input of the compiled update, so a new one compiles nothing.
    # Other numbers are static, so that `1 - b2` is computed in double precision.
    always_input: bool = False
    as_schedule: bool = False  # The maker gets a function of the step, unless it is a number.
    apart: bool = False  # The maker gets `(common factor, this leaf's factor)`.
    reported: bool = True

    def accept(self, name: str, value: Any) -> Any:
        numbers, schedules, adjustables, trees, givens = factors = factors_of(value)
        if trees and self.varies_by == "step":
            raise TypeError(f"{name} is one value for the whole tree, so it cannot be per_leaf")
        # Only a whole product has a range, so a factor alone need not be in it.
        check = self.check if sum(map(len, factors)) == 1 else checks.check_number
        for number in (*numbers, *(first for _, first in adjustables)):
            check(**{name: number})
        if not (schedules or adjustables or trees or givens) and len(numbers) > 1:
            self.check(**{name: math.prod(numbers)})
        for tree in trees:
            for entry in [] if is_function(tree) else jax.tree.leaves(tree):
                check_entry(check, name, as_numbers(entry))
        return value


def as_numbers(entry: Any) -> Any:
    """A `per_leaf` entry with 0 and 1 in place of booleans."""
    if type(entry) is bool:
        return float(entry)
    return entry.astype("float32") if getattr(entry, "dtype", None) == np.bool_ else entry


def check_entry(check: Callable[..., Any], name: str, entry: Any) -> None:
    """Checks the range of a number, or of all the numbers in an array."""
    if not is_real(entry):
        raise TypeError(f"{name} must hold numbers or arrays, got {describe(entry)}")
    if not is_traced(entry) and np.size(entry) and getattr(entry, "is_fully_addressable", True):
        check(**{name: np.min(np.asarray(entry)).item()})
        check(**{name: np.max(np.asarray(entry)).item()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeafOption(Kind):
    """A Python value for each leaf: a tree, a prefix, or a function that gives one."""

    # From the argument's name, one entry and its leaf's shape to what the maker gets. A
    # maker of stages, which reads the whole argument itself, has None.
    entry: Any = None
    # Where the leaves of a shared buffer differ, a mask becomes an array. Any other option must
    # stay a Python value, so those leaves are updated apart.
    is_mask: bool = False

    def accept(self, name: str, value: Any) -> Any:
        if isinstance(value, RecipeValue):
            raise TypeError(f"{name} takes a tree, a prefix or a function as it is, not {value!r}")
        try:
            self.check(**{name: value})
        except Exception as error:  # Earlier releases never called it, so this cannot refuse.
            warnings.warn(f"the check of {name} failed: {error}", stacklevel=1)
        return value if is_function(value) else jax.tree.map(checks.as_python_scalar, value)


class StaticValues:
    """Options by name, as a key or a static argument of `jit`. They need not be hashable.

    Unlike in a dict, 1, 1.0 and True differ, since a maker can tell them apart.
    """

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticValues) or not same_value(self.values, other.values):
            return False
        return all(type(x) is type(other.values[name]) for name, x in self.values.items())

    def __hash__(self) -> int:
        return hash(tuple(x for x in self.values.values() if isinstance(x, int | float | str)))


MASK = LeafOption(entry=lambda name, entry, shape: checks.as_flag(**{name: entry}), is_mask=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomSeed(Kind):
    """An integer, for which the maker gets a PRNG key."""

    check: Callable[..., Any] = checks.as_seed


class WithContext(Kind):
    """The maker gets `(argument, scope)`, as for a function that takes the user's whole tree."""


def guess_kind(name: str, value: Any) -> Kind:
    """The kind of an argument of a user's rule that declares no hyperparameters."""
    is_step_size = name.endswith(("step_size", "learning_rate")) or name == "lr"
    if isinstance(value, RecipeValue) or (is_step_size and (callable(value) or is_real(value))):
        check = checks.check_number if callable(value) else Kind.check
        return Hyperparam(check=check, varies_by="element", always_input=True, as_schedule=True)
    return Kind()
