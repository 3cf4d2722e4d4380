"""Where `from_optax` keeps the arrays of optax's state, and what the tools may do with them.

A node has only the names of optax's fields, and `mu` or `count` mean different things in different
rules. So names may cause a refusal, but never choose a step. An update has the transformation
itself, and can go by the classes in its state. What is not listed here as safe is refused.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.recipe import Recipe
from .._numerics.arrays import is_inexact, widen_tree
from .._numerics.coding import is_coded
from .._numerics.paths import by_keys
from .._state.node import Node
from .context import StageContext
from .maker_arguments import MakerArguments

FROM_OPTAX = "from_optax"  # The `maker_name` of its nodes.
Path = tuple[str, ...]
_RESERVED = ("params", "state", "master", "evaluated", "update_count", "call_count")

# Their moments may be rounded each on its own, and no schedule reads their counts.
_LIKE_ADAM = (
    "EmaState FactoredState MuonState ScaleByAdamState ScaleByAdanState ScaleByAmsgradState "
    "ScaleByBeliefState ScaleByLionState ScaleByNovogradState ScaleByRmsState ScaleByRssState "
    "ScaleByRmsWithCountState ScaleBySM3State SophiaState TraceState "
)
# Not centered RMSProp's: it takes the root of `nu - mu²`, which rounding can make negative.
_MAY_BE_ROUNDED = _LIKE_ADAM + "ScaleByAdemamixState ScaleBySimplifiedAdEMAMixState"
_MAY_BE_RESET = _LIKE_ADAM + (
    "ApplyIfFiniteState GaLoreState InjectStatefulHyperparamsState MechanicState "
    "ScaleByLBFGSState ScaleByRStdDevWithCountState"
)


class Place(NamedTuple):
    """Where an array of optax's state is kept: in a slot for one leaf, or else as a counter."""

    name: str
    leaf: Path | None = None
    position: Path = ()  # Its index, if the slot holds a list for each leaf.


def _splits(path: Path, x: Any, params: Mapping[Path, Any]) -> Iterator[tuple[Path, Path, Path]]:
    """Yields each way to read a path as `(field, leaf of the parameters, index in a list)`."""
    if () in params:  # Any field could be like a single array, so there its shape must fit too.
        shape = np.shape(params[()])
        if jnp.issubdtype(x.dtype, jnp.inexact) and x.shape[x.ndim - len(shape) :] == shape:
            yield path, (), ()
        return
    for start in (n for n in range(len(path)) if n == 0 or not path[n - 1].isdigit()):
        if path[start:] in params:
            yield path[:start], path[start:], ()
        elif path[start:-1] in params and path[-1].isdigit():
            yield path[:start], path[start:-1], path[-1:]


def places(arrays: Mapping[Path, Any], params: Mapping[Path, Any]) -> dict[Path, Place]:
    """Returns the place of each array of optax's state. Its name is that of its field.

    A name that is taken gets a number. Fields that serve different leaves may share one.
    """
    found: dict[Path, Place] = {}
    owners: dict[tuple[str, Path | None], Path] = {}
    is_slot: dict[str, bool] = {}
    splits = {path: next(_splits(path, x, params), (path, None, ())) for path, x in arrays.items()}
    with_slots = {field[:-1] for field, leaf, _ in splits.values() if leaf is not None}
    # Orbax and Flax do not keep the order of the fields. A count beside moments comes first, so
    # that it has the same name in any chain, and goes with them in `carry_over`.
    for path in sorted(arrays, key=lambda path: (splits[path][0][:-1] not in with_slots, path)):
        field, leaf, index = splits[path]
        word = next((key for key in reversed(field) if not key.isdigit()), "state")
        names = itertools.chain([word], (f"{word}_{n}" for n in itertools.count(2)))
        name = next(
            name
            for name in names
            if name not in _RESERVED
            and is_slot.setdefault(name, leaf is not None) == (leaf is not None)
            and owners.setdefault((name, leaf), field) == field
        )
        found[path] = Place(name, leaf, index)
    return found


def _owners(tree: Any, owner: str = "") -> Iterator[str]:
    """Yields the name of the class of optax's that holds each array, or "" if it is a user's."""

    def is_optax_class(x: Any) -> bool:
        return type(x).__module__.startswith("optax.") and hasattr(x, "_fields")

    for x in jax.tree.leaves(tree, is_optax_class):
        if not is_optax_class(x):
            yield owner
            continue
        for field, child in x._asdict().items():
            is_inner_state = field.endswith(("_state", "_states"))  # It may be anyone's.
            yield from _owners(child, "" if is_inner_state else type(x).__name__)


def _optax_arrays(
    template: Recipe, context: StageContext, node: Node
) -> Iterator[tuple[str, Place, Any]]:
    """Yields the owner, the place and the stored value of each array of optax's in this nest.

    It leaves out what the node lacks, since the update refuses another optimizer's state.
    """
    for label, inner in template.inner.items():
        child = node.children.get(label, node) if template.maker.has_node else node
        yield from _optax_arrays(inner, context, child)
    if template.maker.name == node.maker_name == FROM_OPTAX:
        tx, layout = MakerArguments(template, context).common["tx"], context.layout
        params = jax.eval_shape(widen_tree, layout.tree(node.slots["params"]))
        state = jax.eval_shape(tx.init, params)
        found = places(arrays := by_keys(state), by_keys(params))
        keys = by_keys(layout.tree_def.unflatten(layout.paths))
        for owner, place in zip(_owners(state), map(found.__getitem__, arrays), strict=True):
            if place.leaf is None and place.name in node.counters:
                yield owner, place, node.counters[place.name]
            elif place.leaf is not None and place.name in node.slots:
                yield owner, place, node.slots[place.name].get(keys[place.leaf])


def refuse_rounding_of_optax(template: Recipe, context: StageContext, node: Node) -> None:
    """Raises if this nest has a rounded slot of optax's that is not known to bear it."""
    for owner, place, value in _optax_arrays(template, context, node):
        is_rounded = any(map(is_coded, jax.tree.leaves(value, is_coded)))
        if is_rounded and owner not in _MAY_BE_ROUNDED.split():
            raise TypeError(
                f"compact cannot round {place.name!r} of {owner or 'your own state'} in "
                "from_optax, since the rule may need it exactly, as centered RMSProp does for "
                "nu - mu²: write compact(opt, moments=32). carry_over converts a state"
            )


def refuse_reset_of_optax(template: Recipe, context: StageContext, node: Node) -> None:
    """Raises if this nest has a counter of optax's that may be a schedule's step, or a PRNG key."""
    for owner, place, value in _optax_arrays(template, context, node):
        if place.leaf is not None or owner in _MAY_BE_RESET.split():
            continue
        if not owner or not (is_inexact(value.dtype) or value.dtype == bool):
            raise TypeError(
                f"a reset would set back {place.name!r} of {owner or 'your own state'} in "
                "from_optax, so a schedule or noise that reads it would start again each time. "
                "Pass reset_state=False, or use one of minopt's own rules, whose schedules go on"
            )
