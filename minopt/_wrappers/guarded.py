"""Dropping bad gradients, and telling whether the last one was used."""

import functools

import jax.numpy as jnp

from .._base.branch import when
from .._base.types import Array, Buffers, Step
from .._declare import own_wrapper
from .._lift.wrapper import Inner, Own, WrapperPair
from .._state.node import Node, outline
from .._state.state import OptimizerState, open_state
from .counting import increment, new_counter
from .skip import SKIP, SkipFn, judge, no_verdict, skip_not_finite

_COUNTS = ("gradient_step", "skipped", "skipped_in_a_row")


@own_wrapper(dict(skip=SKIP), clock="gradient_step", lasting=(*_COUNTS, "should_skip", "report"))
def guarded(inner: Inner, skip: SkipFn = skip_not_finite) -> WrapperPair:
    """Drops a bad gradient: `inner` does not run, and its schedules do not advance.

    `counters` gives `skipped`, `skipped_in_a_row` and the last report.

    Args:
        skip: `(grads, gradient_step, params) -> (should_skip, report)`, as in `accumulate`.

    >>> opt_init, opt_update, get_params = minopt.guarded(minopt.sgd(1.0))
    >>> state = opt_update(0, jnp.nan, opt_init(5.0))
    >>> print(get_params(state), minopt.counters(state)["skipped"])
    5.0 1
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        own = {name: new_counter() for name in (*_COUNTS, "age")}
        return inner.init(params), own | no_verdict(skip, inner, params)

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        verdict = judge(skip, inner, grads, own["gradient_step"], inner.params(state))
        bad = verdict["should_skip"]
        state = when(~bad, functools.partial(inner.update, own["age"], grads), state)
        used = {n: jnp.where(bad, own[n], increment(own[n])) for n in ("gradient_step", "age")}
        dropped = {
            "skipped": jnp.where(bad, increment(own["skipped"]), own["skipped"]),
            "skipped_in_a_row": jnp.where(bad, increment(own["skipped_in_a_row"]), 0),
        }
        return state, verdict | used | dropped

    return init, update


def _ran(node: Node) -> list[Array]:
    inside = [flag for child in node.children.values() for flag in _ran(child)]
    if node.kind not in ("accumulate", "guarded") or not node.children:
        return inside
    counts = node.counters
    done = (counts.get("mini_step", 0) == 0) & (counts["gradient_step"] > 0)
    done &= jnp.logical_not(counts.get("should_skip", False))
    return [done & flag for flag in inside] or [done]


def has_updated(state: OptimizerState) -> Array:
    """Whether the last call of `accumulate` or `guarded` ran the rule inside it.

    With parameter groups in `state`, it tells whether any group with such a wrapper did.

    >>> opt_init, opt_update, _ = minopt.accumulate(minopt.sgd(1.0), 2)
    >>> print(minopt.has_updated(opt_update(0, 1.0, opt_init(0.0))))
    False
    """
    _, root = open_state(state)
    if not (flags := _ran(root)):
        raise TypeError(
            f"has_updated needs a state of accumulate or guarded, got {outline(root.inner)}"
        )
    return functools.reduce(jnp.logical_or, flags)
