"""Defines the stage: an optimizer on buffers, which is what wrappers compose.

Every rule and wrapper is lifted to a stage. The boundary converts between the user's pytrees and
buffers once, around the outermost stage.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from .._arguments.recipe import Recipe
from .._arguments.template import SeedPlaceholder
from .._matrices.axes import BY_RANK
from .._numerics.arrays import as_strongly_typed, is_narrow, is_traced, match_dtypes
from .._numerics.coding import is_coded
from .._numerics.types import Buffers, Slots, Step
from .._state import counts
from .._state.array_states import check_structure
from .._state.node import Node, optimizer_name
from .._state.roles import OPTIONAL_ROLES, ROUNDINGS
from .context import StageContext
from .rows import refuse_rows, restore_unnamed_rows


@dataclasses.dataclass(eq=False)
class Stage:
    """An optimizer that works on dicts of buffers, and keeps its state in a `Node`.

    Callers use `init`, `update` and `params`, which do the bookkeeping that every stage needs. A
    subclass writes `start`, `step` and `weights`. The defaults of the others suit a wrapper.
    """

    template: Recipe

    def start(self, context: StageContext, params: Buffers) -> Node:
        """Returns a fresh node for the weights of every floating-point buffer, widened."""
        raise NotImplementedError

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after one update. Its counts are in the context, and not in the node.

        A gradient may still be in half precision, and is widened only where it is used, since XLA
        would store a wide copy that is passed into a `cond`. That of a frozen buffer is None.
        """
        raise NotImplementedError

    def weights(self, context: StageContext, node: Node) -> Buffers:
        """Returns the weights that this stage trains."""
        return self.inner.params(context, node.inner)

    def sharing_tags(self, context: StageContext) -> list[Hashable]:
        """Returns a tag for each leaf. Leaves may share a buffer if theirs are equal, not None."""
        return self.inner.sharing_tags(context)

    @property
    def inner(self) -> "Stage":
        """The stage that a wrapper of one optimizer wraps."""
        return self.template.inner[""].built

    @property
    def needs_gradients(self) -> bool:
        """Whether a rule in this nest reads the gradients. `lbfgs` computes its own."""
        inner = self.template.inner.values()
        return not inner or any(template.built.needs_gradients for template in inner)

    @property
    def takes_rows(self) -> bool:
        """Whether a `rows(...)` gradient may reach `step`."""
        return self.template.maker.roles.sparse

    def init(self, context: StageContext, params: Buffers) -> Node:
        """Returns a fresh node, which records the maker's name and roles, and has its counts."""
        maker, node = self.template.maker, self.start(context, params)
        self._check_declared_names(node)
        roles = maker.roles.with_axes(self.letters_by_path(context, node))
        return with_counts(self.template, node.replace(maker_name=maker.name, roles=roles), 0)

    def update(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after `step`. Rows that a sparse gradient does not name are kept."""
        self._check_maker(node)
        if any(x.ndim for x in node.counts.values()):  # A stack of runs, from `vmap(opt_init)`.
            return jax.vmap(functools.partial(self.update, context))(grads, node)
        if not self.takes_rows:
            refuse_rows(context, grads, node)
        context, new_counts = advanced_counts(context, node)
        new = self.step(context, grads, node.without_counts()).with_counts(new_counts)
        return restore_unnamed_rows(context.rows, new, node) if context.rows else new

    def params(self, context: StageContext, node: Node) -> Buffers:
        """Returns the `weights` of a node that this stage's maker made."""
        self._check_maker(node)
        return self.weights(context, node)

    def letters_by_path(self, context: StageContext, node: Node) -> dict[str, str]:
        """Returns the axes of each leaf in this nest that has letters, if the maker takes any."""
        if (axes := self.template.axes) is None:
            return {}
        layout, letters = context.layout, context.per_leaf(axes)
        keys = {key for part in node.walk() for key in part.buffer_keys}
        return {
            layout.paths[n]: letters[n]
            for key in keys
            for n in layout.leaf_indices[key]
            if isinstance(letters[n], str) and letters[n] != BY_RANK
        }

    def _check_maker(self, node: Node) -> None:
        """Refuses another maker's node. One from plain tuples has no name, and fits any rule."""
        name = self.template.maker.name
        if node.maker_name != name and (node.maker_name is not None or self.template.inner):
            raise TypeError(f"{name} was given a state made by {optimizer_name(node)}")

    def _check_declared_names(self, node: Node) -> None:
        """Raises if the maker declares an entry that it lacks, or uses a name of minopt's."""
        maker, entries = self.template.maker, list(node.entries)
        roles = {} if maker.roles.default else maker.roles.by_name
        names_by_keyword = {
            "roles": [name for name, role in roles.items() if role not in OPTIONAL_ROLES],
            "lasting": () if callable(maker.roles.lasting) else maker.roles.lasting,
        }
        for keyword, names in names_by_keyword.items():
            if unknown := [name for name in names if name not in entries]:
                raise ValueError(f"{keyword} has {unknown[0]!r}, which is none of {entries}")
        if taken := [name for name in counts.NAMES if name in entries]:
            raise ValueError(f"{maker.name} has an entry {taken[0]!r}, a name that minopt keeps")


def stored_like(old: Slots, new: Slots, context: StageContext) -> Slots:
    """Returns what an update made in the dtypes of the old state, whose structure it must have."""
    return match_dtypes(check_structure(new, old), old, context.call_count)


def is_checked(recipe: Recipe) -> bool:
    """Returns whether the optimizer's leaves are checked and cast.

    They are, except for a bare rule, alone or in `unfused`, which works as in JAX's module.
    """
    return not recipe.maker.bare and (recipe.maker.has_node or is_checked(recipe.inner[""]))


def has_slots_that_need_calls(node: Node) -> bool:
    """Returns whether a node keeps a point, or a slot that is rounded to a narrow dtype."""
    arrays = jax.tree.leaves([x for name, x in node.slots.items() if name != "params"], is_coded)
    is_rounded = any(not is_coded(x) and is_narrow(getattr(x, "dtype", bool)) for x in arrays)
    return is_rounded or any(node.role(name) == "point" for name in node.slots)


def _needed_counts(template: Recipe, node: Node) -> list[str]:
    """Returns the names of the counts that a node of this maker must have."""
    if template.maker.bare:
        return []
    names = [counts.COUNT] if template.maker.roles.reads_count else []
    has_seed = any(isinstance(x, SeedPlaceholder) for x in template.arguments.values())
    return [*names, counts.CALLS] if has_seed or has_slots_that_need_calls(node) else names


def with_counts(template: Recipe, node: Node, start: int) -> Node:
    """Returns the node with each count that it needs. One that it lacks begins at `start`."""
    lacking = [name for name in _needed_counts(template, node) if name not in node.counters]
    return node.with_counts(as_strongly_typed(dict.fromkeys(lacking, np.float32(start))))


def advanced_counts(context: StageContext, node: Node) -> tuple[StageContext, dict[str, Any]]:
    """Returns the context with a node's counts for this update, and those to store after it."""
    # Only an old state needs what a wrapper has passed: see `_triple/unusual_states.py`.
    passed = {counts.COUNT: context.update_count}
    new_counts = {
        name: counts.advanced(x, context.step, passed.get(name)) for name, x in node.counts.items()
    }
    # If the update read the old counts, a GPU would copy them before it overwrites them.
    now = {name: counts.decode(x) - 1 for name, x in new_counts.items()}
    context = context._replace(
        update_count=now.get(counts.COUNT, context.update_count),
        call_count=now.get(counts.CALLS, context.step),
    )
    return context, new_counts


def latest_call(node: Node) -> Step:
    """Returns the number of a nest's last update, by the first count in it, or else None.

    A nest that has a rounded slot has such a count, and a wrapper that writes the slot draws its
    noise from that.
    """
    for part in node.walk():
        for name, x in part.counters.items():
            if name == counts.CALLS:
                return counts.decode(x) - 1
            if part.role(name) == ROUNDINGS:
                return x - 1
    return None


def require_known_counts(node: Node) -> None:
    """Raises if a rule must take its count from `i`, in an update whose `i` is None.

    Under `jit` that cannot be seen.
    """
    count = node.counters.get(counts.COUNT, 0)
    if not is_traced(count) and np.any(np.asarray(count) == counts.UNKNOWN):
        raise TypeError(
            f"i is None, but {node.maker_name} does not know how many updates its moments have "
            "had: pass that number as i once, or use set_step(state, updates)"
        )
    for child in () if node.roles.clock else node.children.values():
        require_known_counts(child)
