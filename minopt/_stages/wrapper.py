"""Lifts the `(init, update)` of a `@wrapper` to a stage."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from .._arguments.template import period_of, step_inside
from .._numerics.arrays import as_strongly_typed, widen, widen_tree
from .._numerics.checks import describe
from .._numerics.types import Buffers, State
from .._state.counts import FRESH, time_of
from .._state.node import Node
from .._state.roles import VERDICT
from . import meshes
from .context import StageContext
from .inner import Inner
from .stage import stored_like
from .tree_view import TreeStage, TreeView

Own = dict[str, Any]  # A wrapper's slots and counters.
WrapperPair = tuple[Callable[..., tuple[State, Own]], Callable[..., tuple[State, Own]]]


@dataclasses.dataclass(eq=False)
class Wrapper(TreeStage):
    """Runs the `(init, update)` of a `@wrapper` around the stage of the optimizer inside it."""

    def _functions(self, view: TreeView, is_idle: bool = False) -> Any:
        """Calls the maker with an `Inner` as its first argument, and returns `(init, update)`.

        If that `is_idle`, its updates do nothing, so a trace shows only the wrapper's own work.
        """
        first_argument = next(iter(self.template.arguments))
        inner = Inner(self.template, view, is_idle)
        return view.call_maker(self.template, **{first_argument: inner})

    def _check_result(self, result: Any) -> tuple[Node, Any]:
        """Returns what an author's function returned, if that is `(inner state, entries)`."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Node)):
            raise TypeError(
                f"the functions of {self.template.maker.name} must return the inner state and "
                f"a dict, got {describe(result)}"
            )
        return result

    def start(self, context: StageContext, params: Buffers) -> Node:
        """Returns a node with the entries from the author's `init`, around the inner node."""
        view = TreeView(context, list(params), self.elementwise)
        init = self._functions(view)[0]
        inner_node, entries = self._check_result(init(view.to_tree(params)))
        node = as_strongly_typed(self._node_from_entries(view, entries))
        if (clock := self.template.maker.roles.clock) and clock not in node.counters:
            raise ValueError(f"the clock {clock!r} is none of the counters {list(node.counters)}")
        if clock and self.template.maker.roles.period:
            node = node.with_counters({clock: jnp.zeros_like(node.counters[clock]) + FRESH})
        return node.replace(inner=inner_node)

    def _check_nesting(self, node: Node) -> None:
        """Refuses the two places in which a wrapper that drops bad gradients cannot do its job.

        One is inside a moving average of the gradients. A wrapper with a clock is none, since it
        clears its moment at each tick. The other is outside the average over replicas.
        """
        name = node.maker_name
        if not node.roles.clock and any(node.role(slot) == "moment" for slot in node.slots):
            for guard in (part.maker_name for part in node.walk() if part.counters_with(VERDICT)):
                raise TypeError(
                    f"{name} would keep a bad gradient that {guard} then drops, and spoil all "
                    f"later ones: write {guard}({name}(...)). carry_over converts a state"
                )
        if node.counters_with(VERDICT) and meshes.replica_axes(self.template.inner[""]):
            raise TypeError(
                f"{name} would judge each replica's gradient before they are averaged, so one "
                f"could skip while the others wait for it: write all_reduce({name}(...), axis_name)"
            )

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        """Returns the node after the author's `update`, which itself calls `inner.update`."""
        if clock := self.template.maker.roles.clock:
            # Schedules were called outside `jit`, at this same step. A bare rule calls its own.
            stored, period = node.counters[clock], period_of(self.template)
            time = jnp.asarray(time_of(stored, context.step, period), stored.dtype)
            node = node.with_counters({clock: time})
            step = step_inside(self.template, time, context.step)
            context = context._replace(step=step, update_count=None)
        self._check_nesting(node)
        widened, keys_with_slots = widen_tree(grads), node.buffer_keys
        # A frozen buffer with no gradient is hidden from a sparse wrapper that has no slot for it.
        # Any other wrapper sees zeros.
        for key in (key for key, g in grads.items() if g is None):
            if key in keys_with_slots or not self.template.maker.roles.sparse:
                widened[key] = jnp.zeros_like(widen(context.fixed_weights[key]))
            else:
                del widened[key]
        hidden_keys = tuple(key for key in grads if key not in widened)
        shown_keys = [key for key in grads if key in widened]
        view = TreeView(context, shown_keys, self.elementwise, grads, widened, hidden_keys)

        def run(is_idle: bool = False) -> Any:
            update, entries = self._functions(view, is_idle)[1], self._entries_as_trees(view, node)
            return update(context.step, view.to_tree(widened), node.inner, entries)

        self._refuse_mixing(view, node, lambda: self._check_result(run(True)))
        inner_node, new_entries = self._check_result(run())
        new = self._node_from_entries(view, new_entries).entries
        return node.with_entries(stored_like(node.entries, new, context)).replace(inner=inner_node)
