"""Sets the clocks and the counts of a state."""

import jax.numpy as jnp

from .._base.checks import as_whole_step
from .._base.types import Step
from .._state import counts
from .._state.node import Node, map_nodes
from .._state.state import OptimizerState, layout_and_root, make_state


def set_step(state: OptimizerState, step: Step) -> OptimizerState:
    """`state`, told that it has made `step` updates. It works under `jit`.

    This sets the clock of `accumulate`, `guarded` and any wrapper with `clock=`, which the
    schedules inside them read. It also sets the count of each rule that is not fresh, which bias
    correction reads. A fresh rule has no moments yet, so its count stays 0.

    >>> opt = minopt.guarded(minopt.sgd(minopt.warmup(1.0, 100)))
    >>> minopt.hyperparams(opt, 0, minopt.set_step(opt.init_fn(0.0), 25))
    {'step_size': 0.25}
    """
    layout, root = layout_and_root(state)
    step = as_whole_step(step)

    def with_step(node: Node) -> Node:
        new = {}
        if clock := node.clock:
            # Built on the old array, the new one has its dtype and its place on a mesh.
            old = node.counters[clock]
            new[clock] = jnp.zeros_like(old) + jnp.asarray(step, jnp.result_type(old))
        if (count := node.counters.get(counts.COUNT)) is not None:
            new[counts.COUNT] = counts.replaced(count, step, where=count != 0)
        return node.with_counters(new)

    return make_state(layout, root.replace(inner=map_nodes(with_step, root.inner)))
