"""Reads the kinds of a maker's arguments from their annotations.

Each kind in `minopt.kit` is an alias for `Annotated[type, Kind(...)]`. An author may add
`Argument`s to it, which refine the kind, and `| None`, which makes it optional.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from .._numerics import checks
from .kinds import Hyperparam, LeafOption
from .recipe import Kind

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
        replicas: True for a wrapper's `axis_name`, if it averages the gradients along that axis.
            Inside the wrapper, devices along it then count as replicas, and not as shards.
    """

    check: Callable[[str, Any], Any] | None = None
    varies_by: Literal["nothing", "step", "leaf", "element"] | None = None
    entry: Callable[[str, Any, tuple[int, ...]], Any] | None = None
    apart: bool = False
    reported: bool = True
    replicas: bool = False

    def __post_init__(self) -> None:
        if self.varies_by not in (None, *_VARIES_BY):
            raise ValueError(f"varies_by must be one of {_VARIES_BY}, got {self.varies_by!r}")


def _refine_kind(kind: Kind, argument: Argument, label: str) -> Kind:
    """Returns `kind` with the settings of an `Argument` applied. `label` is for the error.

    The result may be of another class: `entry` makes a `LeafOption`, `varies_by="nothing"` makes a
    plain `Kind`, and any other setting for numbers turns a `Count` into a `Hyperparam`.
    """
    base_fields: dict[str, Any] = dict(check=kind.check, optional=kind.optional)
    if argument.entry:
        kind = LeafOption(entry=argument.entry, **base_fields)
    is_number = isinstance(kind, Hyperparam) or kind.check is checks.as_count
    has_number_settings = argument.varies_by or argument.apart or not argument.reported
    if has_number_settings and not is_number:
        raise TypeError(
            f"{label} must be a hyperparameter, such as Number, or a Count, to say how it varies"
        )
    changes: dict[str, Any] = {"replicas": kind.replicas or argument.replicas}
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
        raise TypeError(f"{label} must be annotated with one kind of minopt.kit, perhaps `| None`")
    kind = kinds[0] if kinds else Kind()
    if any(isinstance(item, Argument) and item.entry for item in metadata):
        kind = Kind(optional=kind.optional)  # Its check is not for a tree.
    for item in metadata:
        if isinstance(item, Argument):
            kind = _refine_kind(kind, item, label)
    return dataclasses.replace(kind, optional=kind.optional or optional)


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
    function: Callable[..., Any], varies_by: Any, uses_kit: bool = True
) -> dict[str, Kind]:
    """Returns the kinds that a maker's annotations declare, by the names of their arguments.

    `varies_by` is for a hyperparameter that does not say how it may vary. An annotation that cannot
    be evaluated may be a kind, so it is refused if the maker `uses_kit`, or has any other kind.
    """
    kinds, problems = {}, []
    module_names = getattr(inspect.unwrap(function), "__globals__", {})
    for name, parameter in checks.signature_of(function).parameters.items():
        label = f"the argument {name} of {getattr(function, '__name__', 'a maker')}"
        holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            hints = typing.get_type_hints(holder, module_names, include_extras=True)
            annotation = _expand_aliases(hints[name])
        except Exception as error:
            problems.append(f"the annotation of {label} cannot be evaluated: {error}")
            continue
        if kind := _kind_of_annotation(annotation, label):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{label} takes many values, so it cannot have a kind")
            if isinstance(kind, Hyperparam) and kind.varies_by is None:
                kind = dataclasses.replace(kind, varies_by=varies_by)
            kinds[name] = kind
    if problems and (uses_kit or kinds):
        raise TypeError(f"{problems[0]}. Import what it names at the top of the file")
    return kinds
