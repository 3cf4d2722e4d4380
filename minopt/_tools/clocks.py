"""Sets the counts of the wrappers that keep the step themselves."""

import jax.numpy as jnp

from .._base.checks import as_whole_step
from .._base.types import Step
from .._recipes.recipe import BUILT_IN
from .._state.node import Node
from .._state.roles import AGE, Roles
from .._state.state import OptimizerState, layout_and_root, make_state


def _declared_roles(node: Node) -> Roles:
    """Returns a node's roles, from its built-in maker if a pickle has not kept them all."""
    maker = getattr(BUILT_IN.get(node.maker_name or ""), "_maker", None)
    return maker.roles if maker and node.roles.is_unpickled else node.roles


def clock_name(node: Node) -> str | None:
    """Returns the name of the counter that schedules inside this node read, if it has one."""
    clock = _declared_roles(node).clock
    return clock if clock in node.counters else None


def _with_step(node: Node, step: Step, is_restarted: bool) -> Node:
    """Returns the nest with each clock at `step`, and the age beside it unless `is_restarted`.

    A wrapper restarts the age of all inside it if it has a count of its own for bias correction.
    """
    clock = clock_name(node)
    names = [] if clock is None else [clock] if is_restarted else [clock, "age"]
    counters = {
        # Built on the old array, the new one has its dtype and its place on a mesh.
        name: jnp.zeros_like(old) + jnp.asarray(step, jnp.result_type(old))
        for name, old in node.counters.items()
        if name in names
    }
    ages = [name for name, role in _declared_roles(node).by_name.items() if role == AGE]
    is_restarted = is_restarted or any(name not in names for name in ages)
    children = {k: _with_step(child, step, is_restarted) for k, child in node.children.items()}
    return node.with_counters(counters).with_children(children)


def set_step(state: OptimizerState, step: Step) -> OptimizerState:
    """`state`, told that its rule has already made `step` updates. It works under `jit`.

    `accumulate`, `guarded` and a wrapper with `clock=` ignore the `i` that you pass, and count
    updates themselves. This sets that count, which schedules read, and the counter `age` beside it,
    which bias correction reads. `restarted` keeps its own count, and so does an `age` inside it. A
    state with no such wrapper comes back as it is.

    >>> opt = minopt.guarded(minopt.sgd(minopt.warmup(1.0, 100)))
    >>> minopt.hyperparams(opt, 0, minopt.set_step(opt.init_fn(0.0), 25))
    {'step_size': 0.25}
    """
    layout, root = layout_and_root(state)
    step = as_whole_step(step)
    if not any(map(clock_name, root.walk())):
        return state
    return make_state(layout, _with_step(root, step, is_restarted=False))
