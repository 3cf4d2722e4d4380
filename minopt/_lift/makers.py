"""Turns an author's function into the maker that users call.

`@optimizer` and `@wrapper` both end in `public_maker`. So does `@stage_maker`, the decorator for
the few of minopt's makers that build their stage by hand.
"""

from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias

from .._recipes.annotations import annotated_kinds
from .._recipes.recipe import Maker, Recipe, Wrapped
from .stage import Stage
from .triple import Optimizer, make_triple

P = ParamSpec("P")

# Kinds for a `stage_maker`. The user passes a triple or a dict of them, and it gets templates.
OneTriple: TypeAlias = Annotated[Any, Wrapped()]
Triples: TypeAlias = Annotated[Any, Wrapped(by_label=True)]


def public_maker(
    function: Callable[..., Any], lift: Callable[[Recipe], Stage], **maker_fields: Any
) -> Any:
    """Returns the function that users call in place of an author's `function`.

    `lift` builds the stage from a template.
    """
    return Maker(function, lift, make_triple, **maker_fields).public


def stage_maker(
    lift: Callable[[Recipe], Stage], **maker_fields: Any
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]:
    """Returns a decorator for a maker with a subclass of `Stage` of its own, such as `partition`.

    It is for what the kit cannot express, such as which buffers there are and which rule gets each.
    The decorated function gives the maker its name, its arguments and its help.
    """
    return lambda function: public_maker(
        function, lift, kinds=annotated_kinds(function, "step"), pure=True, **maker_fields
    )
