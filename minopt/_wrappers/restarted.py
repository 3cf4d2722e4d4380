"""Bias correction for a state that starts in the middle of a run."""

import jax.numpy as jnp

from ..kit import (
    Inner,
    Own,
    Params,
    State,
    Step,
    WrapperPair,
    wrapper,
)
from ..kit.ops import (
    increment,
)


@wrapper(elementwise=True, roles=dict(since_restart="age"), sparse=True, pure=True)
def restarted(inner: Inner) -> WrapperPair:
    """Counts `inner`'s bias correction from this state's first update. Schedules go on.

    Fresh moments at a late step would make Adam's next steps several times too large. Use it
    for a group that is unfrozen, or a rule that is switched, in the middle of a run.

    >>> opt_init, opt_update, get_params = minopt.restarted(minopt.adam(1.0))
    >>> print(get_params(opt_update(5000, 7.0, opt_init(0.0))).round(3))
    -1.0
    """

    def init(params: Params) -> tuple[State, Own]:
        return inner.init(params), {"since_restart": jnp.int32(0)}

    def update(i: Step, grads: Params, state: State, own: Own) -> tuple[State, Own]:
        age = own["since_restart"]
        return inner.update(age, grads, state), {"since_restart": increment(age)}

    return init, update
