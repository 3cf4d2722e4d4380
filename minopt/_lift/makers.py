"""Turns an author's function into the maker that users call.

`@optimizer` and `@wrapper` both end in `public_maker`. So does `@stage_maker`, the decorator for
the few of minopt's makers that build their stage by hand.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias

from .._recipes.annotations import annotated_kinds
from .._recipes.recipe import Maker, Recipe, Wrapped
from .._recipes.stage import Stage, StageContext
from .._state import counts
from .._state.node import Node, optimizer_name
from .counting import counted_update, with_counts
from .rows import refuse_rows, restore_unnamed_rows
from .rule import letters_by_path
from .triple import Optimizer, make_triple

P = ParamSpec("P")

# Kinds for a `stage_maker`. The user passes a triple or a dict of them, and it gets templates.
OneTriple: TypeAlias = Annotated[Any, Wrapped()]
Triples: TypeAlias = Annotated[Any, Wrapped(by_label=True)]


def public_maker(
    function: Callable[..., Any],
    lift: Callable[[Recipe], Stage],
    **maker_fields: Any,
) -> Any:
    """Returns the function that users call in place of an author's `function`.

    `lift` builds the stage from a template.
    """

    def build_stage(template: Recipe) -> Stage:
        stage = lift(template)
        return with_name_and_roles(template, stage) if template.maker.has_node else stage

    return Maker(function, build_stage, make_triple, **maker_fields).public


def stage_maker(
    lift: Callable[[Recipe], Stage] = Recipe.call, **maker_fields: Any
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]:
    """Returns a decorator for a maker that builds its `Stage` by hand, such as `partition`.

    It is for what the kit cannot express, such as which buffers there are and which rule gets each.
    By default the decorated function gets the template's arguments, and returns the stage.
    """
    return lambda function: public_maker(
        function, lift, kinds=annotated_kinds(function, "step"), pure=True, **maker_fields
    )


def with_name_and_roles(template: Recipe, stage: Stage, checks_rows: bool = False) -> Stage:
    """Returns `stage` with the bookkeeping that every rule and wrapper needs.

    Its `init` records the maker's name, its roles and its counts in the node, and checks that the
    roles name real entries. Its `update` and `params` refuse a node that another maker made. A
    `rows(...)` gradient is refused unless the maker is sparse, or the stage `checks_rows` itself.
    After an update on one, the rows that were not named get their old values back.
    """
    maker_name, roles = template.maker.name, template.maker.roles

    def check_maker(node: Node) -> Node:
        # A state packed from plain tuples has no name. Any rule accepts it, but no wrapper does.
        if node.maker_name != maker_name and (node.maker_name is not None or template.inner):
            raise TypeError(f"{maker_name} was given a state made by {optimizer_name(node)}")
        return node

    def init(context: StageContext, params: Any) -> Node:
        node = stage.init(context, params)
        with_axes = dataclasses.replace(roles, axes=letters_by_path(template, context, node))
        node = node.replace(maker_name=maker_name, roles=with_axes)
        names_by_keyword = {
            "roles": () if roles.default else roles.by_name,
            "lasting": () if callable(roles.lasting) else roles.lasting,
        }
        for keyword, names in names_by_keyword.items():
            if unknown := [name for name in names if name not in node.entries]:
                raise ValueError(
                    f"{keyword} has {unknown[0]!r}, which is none of {list(node.entries)}"
                )
        if taken := [name for name in counts.NAMES if name in node.entries]:
            raise ValueError(f"{maker_name} has an entry {taken[0]!r}, a name that minopt keeps")
        return with_counts(template, node, 0)

    def checked_update(context: StageContext, grads: Any, node: Node) -> Node:
        node = check_maker(node)
        if not (roles.sparse or checks_rows):
            refuse_rows(context, grads, node)
        new = counted_update(stage, context, grads, node)
        return restore_unnamed_rows(context.rows, new, node) if context.rows else new

    return stage._replace(
        init=init,
        update=checked_update,
        params=lambda context, node: stage.params(context, check_maker(node)),
    )
