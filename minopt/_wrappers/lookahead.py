"""Lookahead."""

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


@kit.wrapper(elementwise=True, slots=("slow",), evaluate="slow", pure=True)
def lookahead(
    inner: kit.Inner,
    sync_period: kit.Count = 6,
    slow_step_size: kit.PerLeaf[kit.Number] = 0.5,
    reset_state: kit.Flag = False,
) -> kit.WrapperPair:
    """Lookahead (Zhang et al., 2019): slow weights that follow `inner`'s fast ones.

    After every `sync_period` steps, both become `slow + slow_step_size·(fast - slow)`.
    `get_params` gives the fast weights and `eval_params` the slow. `reset_state` restarts
    the inner moments and their bias correction at each sync; schedules go on.

    >>> opt_init, opt_update, get_params = minopt.lookahead(minopt.sgd(1.0), 2)
    >>> state = opt_update(0, 1.0, opt_init(0.0))
    >>> print(get_params(state), get_params(opt_update(1, 1.0, state)))
    -1.0 -1.0
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        state = inner.init(params)
        inner.set_params(state, {})  # Fails now, and not at the first sync, if it cannot.
        return state, {"slow": inner.params(state, frozen=False), "steps_since_sync": jnp.int32(0)}

    def sync(states: tuple[kit.State, kit.Own]) -> tuple[kit.State, kit.Own]:
        state, own = states
        fast = inner.params(state, frozen=False)
        slow = {key: s + slow_step_size[key] * (fast[key] - s) for key, s in own["slow"].items()}
        state = inner.set_params(state, slow)
        own = {"slow": slow, "steps_since_sync": jnp.zeros_like(own["steps_since_sync"])}
        return inner.reset(state) if reset_state else state, own

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        steps = own["steps_since_sync"]
        state = inner.update(steps if reset_state else i, grads, state)
        own = own | {"steps_since_sync": steps + 1}
        return ops.when(steps + 1 >= sync_period, sync, (state, own))

    return init, update
