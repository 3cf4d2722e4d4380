"""The kinds of argument that a maker can declare, and the values that a hyperparameter can take.

A kind says what a user may pass for an argument, and what the maker gets in its place:

    Kind          a constant, such as a flag       the same value, after its check
    Hyperparam    a number, schedule or product    its value at this step, for this leaf
    LeafOption    a Python value for each leaf     this leaf's value
    RandomSeed    an integer                       a new PRNG key
    Wrapped       a triple                         an `Inner`, or a template for a maker of stages

`Kind` and `Wrapped` are in `recipe.py`, which needs them. To add a kind:

1. Choose the nearest kind above. For a constant with a new check, make a `Kind(check=...)`. For a
   Python value that differs between leaves, make a `LeafOption(entry=...)`: leaves whose values
   differ are then kept apart, and wrappers get a tree of them. In both cases, go on to step 4.
2. Otherwise subclass one here. Its `accept` checks what the user passes, and returns the form that
   recipes, pickles and configs store. If the default is None, `accept` is not called for None, and
   later code takes None for an absent argument.
3. Arrays in the argument become inputs of the compiled update, and the rest is static. To put
   something else in the template, add a branch to `SplitRecipe._split` in `template.py`. If that is
   a new type of placeholder, add it to `cache_key`, and compute its value in `MakerArguments`. A
   maker is also called for no leaf at all, to inspect it, and
   `MakerArguments.for_probe` says what it gets then.
   `Hyperparam` stands for one number. For a kind that holds several, such as a pair, subclass
   `Kind`, and then visit each place that tests for `Hyperparam` or `HyperparamPlaceholder`. They
   find the `given` names, report values to `hyperparams`, and choose the precision.
4. Export `Annotated[type, TheKind()]` from `kit/__init__.py`, in `__all__` too. Add it to
   the table above, `docs/reference.md`, `docs/guide/custom.md`, and
   `VALUES` in `tests/kit/test_arguments.py`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .._numerics import checks
from .._numerics.arrays import is_traced
from .._numerics.checks import describe, is_real
from .._numerics.paths import is_function
from .._numerics.types import Scalar, Step
from .recipe import Kind, RecipeValue, TreeFunction, same_value


class Factors(NamedTuple):
    """The value of any hyperparameter, written as a product, with its factors sorted by type."""

    numbers: tuple[Scalar, ...] = ()
    schedules: tuple[Callable[[Step], Scalar], ...] = ()
    adjustables: tuple[tuple[str, Scalar], ...] = ()  # Each is a name and an initial value.
    trees: tuple[Any, ...] = ()  # What was passed to `per_leaf`.
    givens: tuple[str, ...] = ()  # The names of keywords of `opt_update`.


class Product(RecipeValue):
    """What `per_leaf`, `adjustable`, `given` and `product` return. It holds their `Factors`."""

    def __call__(self, i: Step) -> Scalar:
        """Returns the value at step `i`. A product of numbers and schedules is a schedule too."""
        self.require_schedule()
        return math.prod([*self._built.numbers, *(f(i) for f in self._built.schedules)])

    def require_schedule(self) -> None:
        """Raises if the value depends on anything but the step."""
        if self._built.adjustables or self._built.trees or self._built.givens:
            raise TypeError(
                f"{self!r} is no function of the step. Give it to a rule directly or in a "
                "product; a rule of your own needs an annotation such as kit.Number to take it"
            )


def _is_schedule_or_product(value: Any) -> bool:
    """Returns whether this is one of minopt's own values for a hyperparameter."""
    return isinstance(value, RecipeValue) and not isinstance(value, TreeFunction)


def factors_of(value: Any) -> Factors:
    """Returns the factors of a `Product`. A number or a schedule is its own only factor."""
    if isinstance(value, Product):
        return value._built
    if isinstance(value, TreeFunction):
        raise TypeError(
            f"{value!r} is no schedule: for a hyperparameter, use per_leaf(by_path(...))"
        )
    return Factors(schedules=(value,)) if callable(value) else Factors(numbers=(value,))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparam(Kind):
    """The kind of a real number that may change from step to step, and perhaps between leaves."""

    check: Callable[..., Any] = checks.check_number
    # As in `Argument`. None leaves it to the decorator: see `annotated_kinds`.
    varies_by: Literal["step", "leaf", "element"] | None = None
    # If True, even a Python number is an input of the compiled update, so a new one compiles
    # nothing. Otherwise it is static, so that Python computes `1 - b2` in double precision.
    always_input: bool = False
    apart: bool = False  # The maker gets `(common factor, this leaf's factor)`.
    reported: bool = True  # `minopt.hyperparams` lists it.

    def accept(self, name: str, value: Any) -> Any:
        """Returns `value` unchanged, after checking those of its factors that are known now."""
        numbers, schedules, adjustables, trees, givens = factors = factors_of(value)
        if trees and self.varies_by == "step":
            raise TypeError(f"{name} is one value for the whole tree, so it cannot be per_leaf")
        # The kind's range holds for the whole product, so one factor of several may be outside it.
        is_single_factor = sum(map(len, factors)) == 1
        any_factor = checks.check_finite if self.always_input else checks.check_number
        check_factor = self.check if is_single_factor else any_factor
        for number in (*numbers, *(initial for _, initial in adjustables)):
            check_factor(**{name: number})
        if not (schedules or adjustables or trees or givens) and len(numbers) > 1:
            self.check(**{name: math.prod(numbers)})
        for tree in trees:
            if _is_schedule_or_product(tree):
                check_entry(check_factor, name, tree)
            for entry in [] if is_function(tree) else jax.tree.leaves(tree):
                check_entry(check_factor, name, bools_as_floats(entry))
        return value


def bools_as_floats(entry: Any) -> Any:
    """Returns a `per_leaf` entry with 0.0 and 1.0 in place of booleans, so a mask can be one."""
    if type(entry) is bool:
        return float(entry)
    return entry.astype("float32") if getattr(entry, "dtype", None) == np.bool_ else entry


def check_entry(check: Callable[..., Any], name: str, entry: Any) -> None:
    """Applies a range check to a number, or to the smallest and largest numbers of an array.

    A tracer, or an array that is partly on other hosts, has only its type checked.
    """
    if not is_real(entry):
        advice = ". Multiply instead, as in product(schedule, per_leaf(numbers)), or use partition"
        problem = f"{name} must hold numbers or arrays, got {describe(entry)}"
        raise TypeError(problem + advice if callable(entry) else problem)
    if not is_traced(entry) and np.size(entry) and getattr(entry, "is_fully_addressable", True):
        check(**{name: np.min(np.asarray(entry)).item()})
        check(**{name: np.max(np.asarray(entry)).item()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeafOption(Kind):
    """The kind of a Python value for each leaf, such as a mask or a string of axes.

    The user passes a pytree like the parameters, a prefix of one, or a function that returns one.
    """

    # `entry(name, value, shape)` checks one leaf's value, and returns what the maker gets. It is
    # None for a maker of stages, which reads the whole argument itself.
    entry: Any = None
    # Where the leaves of a shared buffer differ, a mask becomes an array. Any other option must
    # stay a Python value, so those leaves are updated separately: see `_triple/regrouping.py`.
    is_mask: bool = False
    is_axes: bool = False  # Its values are the letters of each leaf's axes.

    def accept(self, name: str, value: Any) -> Any:
        """Returns the argument with Python scalars for its leaves, or a function unchanged.

        The entries are checked later, by `entry`, when the parameters' shapes are known.
        """
        if _is_schedule_or_product(value):
            raise TypeError(f"{name} takes a tree, a prefix or a function as it is, not {value!r}")
        self.check(**{name: value})
        return value if is_function(value) else jax.tree.map(checks.as_python_scalar, value)


class StaticValues:
    """Wraps a dict of options so that it can be a dict's key or a static argument of `jit`.

    The options need not be hashable. Unlike in Python, 1, 1.0 and True are unequal here, since a
    maker can tell them apart.
    """

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticValues) or not same_value(self.values, other.values):
            return False
        return all(type(x) is type(other.values[name]) for name, x in self.values.items())

    def __hash__(self) -> int:
        hashable = int | float | str | StaticValues
        return hash(tuple(x for x in self.values.values() if isinstance(x, hashable)))


MASK = LeafOption(entry=lambda name, entry, shape: checks.as_flag(**{name: entry}), is_mask=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomSeed(Kind):
    """The kind of an integer seed, in whose place the maker gets a new PRNG key at each step."""

    check: Callable[..., Any] = checks.as_seed
