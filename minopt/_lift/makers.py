"""Turns an author's function into the maker that users call."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ParamSpec, TypeAlias

import jax

from .._recipes.annotations import annotated_kinds
from .._recipes.arguments import MakerArguments
from .._recipes.kinds import Hyperparam
from .._recipes.recipe import Kind, Maker, Recipe, Wrapped
from .._recipes.stage import Stage, StageContext
from .._recipes.template import STAND_IN_VALUE
from .._state.layout import Layout
from .._state.node import Node, optimizer_name
from .rows import restore_unnamed_rows
from .triple import Optimizer, make_triple

P = ParamSpec("P")

# For a maker of stages. It is passed triples, and gets their templates.
OneTriple: TypeAlias = Annotated[Any, Wrapped()]
Triples: TypeAlias = Annotated[Any, Wrapped(by_label=True)]


def declared_kinds(
    function: Callable[..., Any], varies_by: Any, listed: Mapping[str, Hyperparam]
) -> dict[str, Kind]:
    """The kinds that a decorator's keywords list, and those that annotations declare.

    `varies_by` is for a hyperparameter of which neither says how it varies.
    """
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__package__") == __package__:  # Up to where the decorator stands.
        frame = frame.f_back
    kinds = dict(listed) | annotated_kinds(function, frame.f_locals)
    for name, kind in kinds.items():
        if isinstance(kind, Hyperparam) and kind.varies_by is None:
            chosen = name in listed and listed[name].varies_by
            kinds[name] = dataclasses.replace(kind, varies_by=chosen or varies_by)
    return kinds


def public_maker(
    function: Callable[..., Any],
    lift: Callable[[Recipe], Stage],
    show: Any = make_triple,
    **traits: Any,
) -> Any:
    """The function that users call, for an author's function that `lift` makes stages of."""

    def build(template: Recipe) -> Stage:
        return (
            with_name_and_roles(template, lift(template))
            if template.maker.has_node
            else lift(template)
        )

    return Maker(function, build, show, **traits).public


def stage_maker(
    lift: Callable[[Recipe], Stage] = Recipe.call, **traits: Any
) -> Callable[[Callable[P, Any]], Callable[P, Optimizer]]:
    """For what the kit cannot say, such as which buffers there are and who gets them."""
    return lambda function: public_maker(
        function, lift, kinds=declared_kinds(function, "step", {}), pure=True, **traits
    )


def with_name_and_roles(template: Recipe, stage: Stage) -> Stage:
    """The stage, putting its name and roles on its node, and refusing the nodes of others."""
    kind, roles = template.maker.name, template.maker.roles

    def mine(node: Node) -> Node:
        # A state packed from plain cells has no name, and is any rule's.
        if node.maker_name != kind and (node.maker_name is not None or template.inner):
            raise TypeError(f"{kind} was given a state made by {optimizer_name(node)}")
        return node

    def init(context: StageContext, params: Any) -> Node:
        node = stage.init(context, params).replace(maker_name=kind, roles=roles)
        named = {
            "roles": roles.by_name,
            "lasting": () if callable(roles.lasting) else roles.lasting,
        }
        for keyword, names in named.items():
            if unknown := [name for name in names if name not in node.entries]:
                raise ValueError(
                    f"{keyword} has {unknown[0]!r}, which is none of {list(node.entries)}"
                )
        return node

    def update(context: StageContext, grads: Any, node: Node) -> Node:
        new = stage.update(context, grads, mine(node))
        return restore_unnamed_rows(context.rows, new, node) if context.rows else new

    return stage._replace(
        init=init,
        update=update,
        params=lambda context, node: stage.params(context, mine(node)),
    )


def make_triple_with_trial_call(recipe: Recipe) -> Optimizer:
    """Returns a rule's triple, after calling its maker once, so that its own checks fail now.

    There are no leaves and no step yet, so stand-ins take the place of the values that depend on
    those. An option such as `axes` has no stand-in, and with one the checks wait for `init`.
    """
    optimizer = make_triple(recipe)
    split = optimizer.init_fn.__self__.split_recipe  # type: ignore[attr-defined]
    no_leaves = Layout(jax.tree.structure(()), [])
    given = dict.fromkeys(split.givens, STAND_IN_VALUE)
    context = StageContext(no_leaves, {}, split.stand_in_inputs(), split.adjustables, given=given)
    arguments = MakerArguments(split.template, context)
    stand_ins = arguments.for_probe()
    if None not in stand_ins.values():
        arguments.call_maker(arguments.combined_with(stand_ins))
    return optimizer
