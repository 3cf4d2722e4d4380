"""What an update must do for a state that `opt_init` did not make, or that was moved since.

**A state of plain tuples,** as JAX's module has them, has no names. `on_named_state` gives it those
of the optimizer that updates it.

**A pickle** may lack its nodes' roles, and the counts that only the maker's arguments show to be
needed. `node_for_update` adds them.

**A state from before format 3** kept no counts. Its rules read the step, or a counter of the
innermost wrapper that had one, and must go on from that same number. `_storage/migrations.py` works
it out where it can. But a state does not show whether its `lookahead` resets the rule, so that is
left to the first update, and three more pieces of code serve only this:

- The migration stores the count as unknown, or as `counts.presumed`: right unless it is reset.
- A `lookahead` that resets passes its own counter to `inner.update` in place of `i`, as users'
  wrappers did. `Inner.update` hands it down as the context's `update_count`.
- `counts.advanced` prefers that `passed` number to a count that is unknown or presumed.

**Slots that are sharded unlike their weights** need `on_automatic_mesh`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .._arguments.recipe import Recipe
from .._matrices.owners import mesh_of
from .._numerics import workarounds
from .._numerics.types import Step, Updates
from .._stages.meshes import has_slots_sharded_unlike_weights, spec_of
from .._stages.stage import is_checked, with_counts
from .._state import counts, unpacked
from .._state.node import Node
from .._state.state import OptimizerState, layout_and_root, make_state

StateFn = Callable[..., OptimizerState]


def on_named_state(step: StateFn, init_like: StateFn) -> StateFn:
    """Returns `step`, but a state of plain tuples such as `(x, m, v)` is first given names.

    It is checked against the fresh state `init_like(template, inputs, state)`, and packed like it.
    """

    def named_step(
        template: Recipe, inputs: Any, i: Step, grads: Updates, state: OptimizerState, given: Any
    ) -> OptimizerState:
        layout, root = layout_and_root(state)
        if root.inner.maker_name is not None or not is_checked(template):
            return step(template, inputs, i, grads, state, given)
        if not layout.leaves:
            return state
        like = jax.eval_shape(functools.partial(init_like, template, inputs), state)
        subtrees = [subtree for subtree, _ in unpacked.to_subtrees(layout, root)]
        hints = [unpacked.PackingHint()] * len(subtrees)
        layout, root = unpacked.from_subtrees_like(*layout_and_root(like), subtrees, hints)
        if i is None and counts.COUNT in root.inner.counters:
            raise TypeError("i is None, but a state of plain tuples has no count of its updates")
        packed, tree_def, defs = step(template, inputs, i, grads, make_state(layout, root), given)
        # The result is unnamed again, since the carry of a `scan` must keep its structure. A plain
        # list lacks the hints from which `OptimizerState` would restore the names.
        return OptimizerState(packed, tree_def, list(defs))

    return named_step


def on_automatic_mesh(step: StateFn) -> StateFn:
    """Returns `step`, but XLA chooses the shardings where those of an explicit mesh disagree."""

    def sharded_step(
        template: Recipe, inputs: Any, i: Step, grads: Updates, state: OptimizerState, given: Any
    ) -> OptimizerState:
        run: StateFn = functools.partial(step, template)
        if is_checked(template) and has_slots_sharded_unlike_weights(layout_and_root(state)[1]):
            mesh, specs = mesh_of(jax.tree.leaves(state)), jax.tree.map(spec_of, state)
            run = workarounds.with_automatic_axes(run, mesh, specs)
        return run(inputs, i, grads, state, given)

    return sharded_step


def node_for_update(template: Recipe, node: Node, i: Step) -> Node:
    """Returns the outermost stage's node, with all that the update at `i` needs to find in it."""
    return _with_roles_and_counts(template, _with_long_runs(node) if i is None else node)


def _with_roles_and_counts(template: Recipe, node: Node) -> Node:
    """Returns a nest with its makers' roles, and an unknown count for each that it lacks."""
    if not template.maker.has_node:
        return _with_roles_and_counts(template.inner[""], node)
    if node.maker_name != template.maker.name or node.children.keys() != template.inner.keys():
        return node  # It is another optimizer's state, which the stage will refuse.
    children = {
        label: _with_roles_and_counts(inner, node.children[label])
        for label, inner in template.inner.items()
    }
    roles = template.maker.roles.with_axes(node.roles.axes)
    return with_counts(template, node.with_children(children).replace(roles=roles), counts.UNKNOWN)


def _with_long_runs(node: Node, is_untimed: Any = False) -> Node:
    """Returns a nest for an update whose `i` is None, with no count left to an unstarted clock.

    Such a clock starts at 0, which cannot be the age of moments that came from elsewhere. So they
    are taken for those of a long run, as they are without a clock.
    """
    if node.clock and node.roles.period:
        is_untimed = node.counters[node.clock] <= 0
    if (count := node.counters.get(counts.COUNT)) is not None and is_untimed is not False:
        is_long_run = is_untimed & (count == counts.UNKNOWN)
        return node.with_counts({counts.COUNT: counts.replaced(count, counts.SETTLED, is_long_run)})
    return node.with_children({k: _with_long_runs(x, is_untimed) for k, x in node.children.items()})
