"""Reads the kinds of a maker's arguments from their annotations.

Each kind in `minopt.kit` is an alias for `Annotated[type, Kind(...)]`. An author may add
`Argument`s to it, which refine the kind, and `| None`, which makes it optional.
"""

import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from .._base import checks
from .kinds import Hyperparam, LeafOption
from .recipe import Kind

# The kit's names for kinds. Errors list them, and they tell whether an annotation that cannot be
# evaluated was meant as a kind.
_HYPERPARAM_KIND_NAMES = ("Rate", "Number", "Fraction", "NonNegative", "Positive")
_OTHER_KIND_NAMES = (
    "Flag",
    "Count",
    "DType",
    "Mask",
    "Axes",
    "Seed",
    "Function",
    "Fixed",
    "PerLeaf",
)
_KIND_NAMES = _HYPERPARAM_KIND_NAMES + _OTHER_KIND_NAMES
_VARIES_BY = ("nothing", "step", "leaf", "element")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Argument:
    """Refines a kind, or makes a new one: `Annotated[Fraction, Argument(varies_by="leaf")]`.

    Args:
        check: a function `check(name, value)` that raises if the value is bad. It replaces the
            kind's own check, such as a `Fraction`'s range. If the argument never changes during a
            run, `check` may return a converted value, which is stored in place of the user's.
            Otherwise its result is ignored. For a mask, or together with `entry`, it gets the
            whole argument and not one leaf's value.
        varies_by: how much a number may vary. `"nothing"` allows only a constant. `"step"` allows
            one value for the whole tree, which may change at each step. `"leaf"` also allows a
            number for each leaf, and `"element"` an array for each leaf.
        entry: makes the argument a Python value for each leaf, which the user passes as they would
            a mask. `entry(name, value, shape)` checks the value for one leaf of that shape, and
            returns what the maker gets. The result is never traced, unless it is an array.
        apart: if True, the maker gets a pair in place of its product: the factor that all leaves
            have in common, and this leaf's `per_leaf` factor, which is 1 if there is none.
        reported: if False, `minopt.hyperparams` leaves the argument out.
        added: True for an argument that was added after its maker was released. Configs and
            pickles leave it out while it is None, so that the older maker can still load them.
    """

    check: Callable[[str, Any], Any] | None = None
    varies_by: Literal["nothing", "step", "leaf", "element"] | None = None
    entry: Callable[[str, Any, tuple[int, ...]], Any] | None = None
    apart: bool = False
    reported: bool = True
    added: bool = False

    def __post_init__(self) -> None:
        if self.varies_by not in (None, *_VARIES_BY):
            raise ValueError(f"varies_by must be one of {_VARIES_BY}, got {self.varies_by!r}")


def _refine_kind(kind: Kind, argument: Argument, label: str) -> Kind:
    """Returns `kind` with the settings of an `Argument` applied. `label` is for the error.

    The result may be of another class: `entry` makes a `LeafOption`, `varies_by="nothing"` makes a
    plain `Kind`, and any other setting for numbers turns a `Count` into a `Hyperparam`.
    """
    base_fields: dict[str, Any] = dict(check=kind.check, optional=kind.optional, added=kind.added)
    if argument.entry:
        kind = LeafOption(entry=argument.entry, **base_fields)
    is_number = isinstance(kind, Hyperparam) or kind.check is checks.as_count
    has_number_settings = argument.varies_by or argument.apart or not argument.reported
    if has_number_settings and not is_number:
        raise TypeError(
            f"{label} must be one of {_HYPERPARAM_KIND_NAMES} or Count to say how it varies"
        )
    changes: dict[str, Any] = {"added": kind.added or argument.added}
    if check := argument.check:
        # A kind calls `check(name=value)`, but an author writes `check(name, value)`.
        changes["check"] = lambda **named_value: check(*named_value.popitem())
    if argument.varies_by == "nothing":
        return Kind(**base_fields | changes)
    if has_number_settings:
        kind = kind if isinstance(kind, Hyperparam) else Hyperparam(**base_fields)
        changes["varies_by"] = argument.varies_by or kind.varies_by
        changes["apart"] = argument.apart or kind.apart
        changes["reported"] = argument.reported and kind.reported
    return dataclasses.replace(kind, **changes)


def _kinds_and_refinements(annotation: Any) -> Iterator[Kind | Argument]:
    """Yields each `Kind` and `Argument` at any depth of an annotation, from left to right."""
    if isinstance(annotation, Kind | Argument):
        yield annotation
    for type_argument in typing.get_args(annotation):
        yield from _kinds_and_refinements(type_argument)


def _kind_of_annotation(annotation: Any, label: str) -> Kind | None:
    """Returns the kind that an evaluated annotation declares, or None for an ordinary type.

    It refuses a kind that is inside another type, as in `list[Rate]`, and two kinds at once.
    """
    if not (metadata := list(_kinds_and_refinements(annotation))):
        return None
    members = typing.get_args(annotation) if typing.get_origin(annotation) is typing.Union else ()
    optional = len(members) == 2 and type(None) in members
    without_none = next(x for x in members if x is not type(None)) if optional else annotation
    kinds = [item for item in metadata if isinstance(item, Kind)]
    if typing.get_origin(without_none) is not Annotated or len(kinds) > 1:
        raise TypeError(f"{label} must be annotated with one of {_KIND_NAMES}, perhaps `| None`")
    kind = kinds[0] if kinds else Kind()
    if any(isinstance(item, Argument) and item.entry for item in metadata):
        kind = Kind(optional=kind.optional, added=kind.added)  # Its check is not for a tree.
    for item in metadata:
        if isinstance(item, Argument):
            kind = _refine_kind(kind, item, label)
    return dataclasses.replace(kind, optional=kind.optional or optional)


def _evaluate_annotation(annotation: Any, function: Any, local_names: Mapping[str, Any]) -> Any:
    """Returns an annotation of `function` as an object, with its type aliases expanded.

    It may be a string, as it is under `from __future__ import annotations`. Then it is evaluated
    in the function's module, with `local_names` as the local variables.
    """
    for _ in range(2):  # Under that import, a quoted annotation is a string inside a string.
        if isinstance(text := _source_if_forward_ref(annotation), str):
            module_globals = getattr(inspect.unwrap(function), "__globals__", {})
            annotation = eval(text, module_globals, dict(local_names))
    return _expand_aliases(annotation)


def _source_if_forward_ref(annotation: Any) -> Any:
    """Returns the source of an annotation that Python 3.14 could not evaluate, or else itself."""
    return getattr(annotation, "__forward_arg__", annotation)


def _expand_aliases(annotation: Any, expanding: tuple[Any, ...] = ()) -> Any:
    """Returns the annotation with each alias that a `type` statement made replaced by its value.

    `expanding` holds the aliases around this one, since an alias may refer to itself.
    """
    origin, type_arguments = typing.get_origin(annotation), typing.get_args(annotation)
    alias: Any = origin or annotation
    if type(alias).__name__ == "TypeAliasType" and alias not in expanding:
        value = alias.__value__
        if type_arguments and (variables := getattr(value, "__parameters__", ())):
            bindings = dict(zip(alias.__type_params__, type_arguments, strict=False))
            value = value[tuple(bindings.get(variable, variable) for variable in variables)]
        return _expand_aliases(value, (*expanding, alias))
    if origin is Annotated:
        return Annotated[*(_expand_aliases(x, expanding) for x in type_arguments)]
    if origin in (typing.Union, types.UnionType):
        return typing.Union[*(_expand_aliases(x, expanding) for x in type_arguments)]
    return annotation


def annotated_kinds(
    function: Callable[..., Any], local_names: Mapping[str, Any]
) -> dict[str, Kind]:
    """Returns the kinds that a maker's annotations declare, by the names of their arguments.

    `local_names` are the local variables where the maker is defined. An annotation that cannot be
    evaluated may be an unrelated type that is imported only for a type checker. So it is an error
    only if it may have been meant as a kind.
    """
    kinds, unresolved = {}, {}
    any_kind_name = "|".join(_KIND_NAMES)
    for name, parameter in checks.signature_of(function).parameters.items():
        label = f"the argument {name} of {getattr(function, '__name__', 'a maker')}"
        try:
            annotation = _evaluate_annotation(parameter.annotation, function, local_names)
        except Exception as error:
            text = str(_source_if_forward_ref(parameter.annotation))
            problem = f"{label} has the annotation {text}, which fails: {error}"
            if re.search(rf"\bkit\.({any_kind_name})\b|minopt\.kit", problem):
                raise TypeError(f"{problem}. Import the kit at the top of the file") from None
            unresolved[problem] = re.search(rf"\b({any_kind_name})\b", text)
            continue
        if kind := _kind_of_annotation(annotation, label):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{label} takes many values, so it cannot have a kind")
            kinds[name] = kind
    for problem, names_a_kind in unresolved.items():
        if kinds or names_a_kind:
            raise TypeError(f"{problem}. It may be a kind, so import it at the top of the file")
    return kinds
