"""All that a rule or a wrapper is written with, whether it is minopt's or yours.

An argument's annotation is its *kind*, which says what it may be:
`def lion(step_size: Rate, b1: Fraction = 0.9)`. Add `| None` to allow None too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from .._arguments import kinds as _kinds
from .._arguments.annotations import Argument
from .._arguments.hyperparams import product
from .._arguments.recipe import Kind as _Kind
from .._arguments.schedules import warmup
from .._matrices.axes import as_axis_letters as _as_axis_letters
from .._numerics import checks as _checks
from .._numerics.types import Array, ArrayTriple, Params, Slots, State, Step
from .._stages.inner import Inner
from .._stages.wrapper import Own, WrapperPair
from .._triple.decorators import optimizer, wrapper
from . import ops

# Hyperparameters. The caller may pass a number, a schedule, or what `per_leaf`, `adjustable`,
# `given` or `product` makes. The maker gets the value at this step.
# A `Rate` is an input of the compiled update, so a new one compiles nothing.
Rate: TypeAlias = Annotated[Any, _kinds.Hyperparam(check=_checks.check_finite, always_input=True)]
Number: TypeAlias = Annotated[Any, _kinds.Hyperparam()]
Fraction: TypeAlias = Annotated[Any, _kinds.Hyperparam(check=_checks.check_fraction)]
NonNegative: TypeAlias = Annotated[Any, _kinds.Hyperparam(check=_checks.check_nonnegative)]
Positive: TypeAlias = Annotated[Any, _kinds.Hyperparam(check=_checks.check_positive)]

# Arguments that never change in a run.
Flag: TypeAlias = Annotated[bool, _Kind(check=_checks.as_flag)]
Count: TypeAlias = Annotated[int, _Kind(check=_checks.as_count)]
DType: TypeAlias = Annotated[Any, _Kind(check=_checks.as_dtype_name, optional=True)]
Function: TypeAlias = Annotated[Callable[..., Any], _Kind(check=_checks.check_callable)]
Mask: TypeAlias = Annotated[Any, _kinds.MASK]  # The maker gets this leaf's booleans, or None.
# The maker gets this leaf's letters, "" if it has None, or None for "*" and if no axes were given.
Axes: TypeAlias = Annotated[Any, _kinds.LeafOption(entry=_as_axis_letters, is_axes=True)]
Seed: TypeAlias = Annotated[Any, _kinds.RandomSeed()]  # An integer. The maker gets a new PRNG key.

_T = TypeVar("_T")
Fixed: TypeAlias = Annotated[_T, Argument(varies_by="nothing")]  # A plain number in that range.
# A wrapper or a whole-tree rule gets a tree like the gradients, and not one number.
PerLeaf: TypeAlias = Annotated[_T, Argument(varies_by="element")]


def first_slot(slots: Slots) -> Array:
    """The `get_params` of a rule whose `slots` start with the weights.

    >>> minopt.kit.first_slot((1.0, 0.0))
    1.0
    """
    return slots[0]


__all__ = [
    "Argument",
    "Array",
    "ArrayTriple",
    "Axes",
    "Count",
    "DType",
    "Fixed",
    "Flag",
    "Fraction",
    "Function",
    "Inner",
    "Mask",
    "NonNegative",
    "Number",
    "Own",
    "Params",
    "PerLeaf",
    "Positive",
    "Rate",
    "Seed",
    "Slots",
    "State",
    "Step",
    "WrapperPair",
    "first_slot",
    "ops",
    "optimizer",
    "product",
    "warmup",
    "wrapper",
]

if not TYPE_CHECKING:  # A type checker would take it that any name exists.

    def __getattr__(name: str) -> Any:
        raise AttributeError(f"minopt.kit has no {name!r}; it has {', '.join(__all__)}")
