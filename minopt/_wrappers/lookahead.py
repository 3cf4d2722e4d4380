"""Lookahead."""

import jax.numpy as jnp

from .._base.branch import when
from .._base.types import Buffers, Hyper, Step
from .._declare import COUNT, FLAG, NUMBER, own_wrapper
from .._lift.wrapper import Inner, Own, WrapperPair
from .._state.node import Node, require_params
from .counting import new_counter


@own_wrapper(
    dict(sync_period=COUNT, slow_step_size=NUMBER, reset_state=FLAG),
    slots=("slow",),
    evaluate="slow",
)
def lookahead(
    inner: Inner, sync_period: int = 6, slow_step_size: Hyper = 0.5, reset_state: bool = False
) -> WrapperPair:
    """Lookahead (Zhang et al., 2019): slow weights that follow `inner`'s fast ones.

    After every `sync_period` steps, both become `slow + slow_step_size·(fast - slow)`.
    `get_params` gives the fast weights and `eval_params` the slow. `reset_state` restarts
    the inner moments and their bias correction at each sync; schedules go on.

    >>> opt_init, opt_update, get_params = minopt.lookahead(minopt.sgd(1.0), 2)
    >>> state = opt_update(0, 1.0, opt_init(0.0))
    >>> print(get_params(state), get_params(opt_update(1, 1.0, state)))
    -1.0 -1.0
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        state = inner.init(params)
        require_params(state)
        return state, {"slow": inner.params(state, frozen=False), "steps_since_sync": new_counter()}

    def sync(both: tuple[Node, Own]) -> tuple[Node, Own]:
        state, own = both
        fast = inner.params(state, frozen=False)
        slow = {key: s + slow_step_size[key] * (fast[key] - s) for key, s in own["slow"].items()}
        state = inner.set_params(state, slow)
        own = {"slow": slow, "steps_since_sync": jnp.zeros_like(own["steps_since_sync"])}
        return inner.reset(state) if reset_state else state, own

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        steps = own["steps_since_sync"]
        state = inner.update(steps if reset_state else i, grads, state)
        return when(steps + 1 >= sync_period, sync, (state, own | {"steps_since_sync": steps + 1}))

    return init, update
