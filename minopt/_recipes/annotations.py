"""Reads the kinds of a maker's arguments from their annotations."""

import dataclasses
import inspect
import re
import types
import typing
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from .._base import checks
from .kinds import Hyperparam, LeafOption
from .recipe import Kind

KINDS = (
    *("Rate", "Number", "Fraction", "NonNegative", "Positive", "Flag", "Count", "DType", "Mask"),
    *("Seed", "Function", "Fixed", "PerLeaf"),
)
_VARIES_BY = ("nothing", "step", "leaf", "element")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Argument:
    """Refines a kind, or makes a new one: `Annotated[Fraction, Argument(varies_by="leaf")]`.

    Args:
        check: `check(name, value)` raises if the value is bad. It takes the place of the kind's
            own check, such as a `Fraction`'s range. For an argument that never changes, it may
            return the form to keep; for any other, what it returns is ignored. For a mask or an
            `entry`, it gets the whole argument, and an error that it raises becomes a warning.
        varies_by: for a number: `"nothing"` fixes it, `"step"` allows one value for the whole
            tree, `"leaf"` one number for each leaf, and `"element"` also arrays.
        entry: makes it a Python value for each leaf, as a mask is. `entry(name, value, shape)`
            checks one leaf's, and returns what the maker gets, which is never traced unless it is
            an array.
        apart: the maker gets `(the factor that all leaves have, this leaf's own factor)`.
        reported: False leaves it out of `minopt.hyperparams`.
        added: it is newer than its maker, so configs and pickles leave it out while it is None.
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


def _refined(kind: Kind, argument: Argument, label: str) -> Kind:
    kept: dict[str, Any] = {"check": kind.check, "optional": kind.optional, "added": kind.added}
    if argument.entry:
        kind = LeafOption(entry=argument.entry, **kept)
    is_number = isinstance(kind, Hyperparam) or kind.check is checks.as_count
    if (argument.varies_by or argument.apart or not argument.reported) and not is_number:
        raise TypeError(f"{label} must be one of {KINDS[:5]} or Count to say how it varies")
    changes: dict[str, Any] = {"added": kind.added or argument.added}
    if check := argument.check:
        changes["check"] = lambda **one: check(*one.popitem())
    if argument.varies_by == "nothing":
        return Kind(**kept | changes)
    if argument.varies_by or argument.apart or not argument.reported:
        kind = kind if isinstance(kind, Hyperparam) else Hyperparam(**kept)
        changes["varies_by"] = argument.varies_by or kind.varies_by
        changes["apart"] = argument.apart or kind.apart
        changes["reported"] = argument.reported and kind.reported
    return dataclasses.replace(kind, **changes)


def _marks(annotation: Any) -> Iterator[Kind | Argument]:
    """The kinds and refinements anywhere in an annotation, in order."""
    if isinstance(annotation, Kind | Argument):
        yield annotation
    for part in typing.get_args(annotation):
        yield from _marks(part)


def _kind(annotation: Any, label: str) -> Kind | None:
    if not (marks := list(_marks(annotation))):
        return None
    options = typing.get_args(annotation) if typing.get_origin(annotation) is typing.Union else ()
    optional = len(options) == 2 and type(None) in options
    whole = next(x for x in options if x is not type(None)) if optional else annotation
    kinds = [mark for mark in marks if isinstance(mark, Kind)]
    if typing.get_origin(whole) is not Annotated or len(kinds) > 1:
        raise TypeError(f"{label} must be annotated with one of {KINDS}, perhaps `| None`")
    kind = kinds[0] if kinds else Kind()
    for mark in marks:
        kind = _refined(kind, mark, label) if isinstance(mark, Argument) else kind
    return dataclasses.replace(kind, optional=kind.optional or optional)


def _resolved(annotation: Any, function: Any, names: Mapping[str, Any]) -> Any:
    """An annotation that is text, as under `from __future__ import annotations`, evaluated."""
    for _ in range(2):  # It may be quoted as well.
        if isinstance(text := _as_text(annotation), str):
            module_globals = getattr(inspect.unwrap(function), "__globals__", {})
            annotation = eval(text, module_globals, dict(names))
    return _without_aliases(annotation)


def _as_text(annotation: Any) -> Any:
    """Returns the source of an annotation that Python 3.14 could not evaluate, or else itself."""
    return getattr(annotation, "__forward_arg__", annotation)


def _without_aliases(annotation: Any, expanding: tuple[Any, ...] = ()) -> Any:
    """Returns the annotation with the value of each alias that a `type` statement made.

    `expanding` holds the aliases around this one, since an alias may refer to itself.
    """
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    alias: Any = origin or annotation
    if type(alias).__name__ == "TypeAliasType" and alias not in expanding:
        value = alias.__value__
        if parts and (variables := getattr(value, "__parameters__", ())):
            arguments = dict(zip(alias.__type_params__, parts, strict=False))
            value = value[tuple(arguments.get(variable, variable) for variable in variables)]
        return _without_aliases(value, (*expanding, alias))
    if origin is Annotated:
        return Annotated[*(_without_aliases(part, expanding) for part in parts)]
    if origin in (typing.Union, types.UnionType):
        return typing.Union[*(_without_aliases(part, expanding) for part in parts)]
    return annotation


def annotated_kinds(function: Callable[..., Any], names: Mapping[str, Any]) -> dict[str, Kind]:
    """The kinds that a maker's annotations declare. `names` are the locals around it."""
    kinds, unresolved = {}, {}
    for name, parameter in checks.signature_of(function).parameters.items():
        label = f"the argument {name} of {getattr(function, '__name__', 'a maker')}"
        try:
            annotation = _resolved(parameter.annotation, function, names)
        except Exception as error:  # It may be a type of the author's own, so go on if it may.
            text = str(_as_text(parameter.annotation))
            problem = f"{label} has the annotation {text}, which fails: {error}"
            if re.search(rf"\bkit\.({'|'.join(KINDS)})\b|minopt\.kit", problem):
                raise TypeError(f"{problem}. Import the kit at the top of the file") from None
            unresolved[problem] = re.search(rf"\b({'|'.join(KINDS)})\b", text)
            continue
        if kind := _kind(annotation, label):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{label} takes many values, so it cannot have a kind")
            kinds[name] = kind
    for problem, names_a_kind in unresolved.items():
        if kinds or names_a_kind:
            advice = "If it is a kind, import it at the top of the file, or it declares nothing"
            warnings.warn(f"{problem}. {advice}", stacklevel=4)
    return kinds
