"""Bias correction for a state that starts in the middle of a run."""

import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


@kit.wrapper(elementwise=True, roles=dict(since_restart="age"), sparse=True, pure=True)
def restarted(inner: kit.Inner) -> kit.WrapperPair:
    """Counts `inner`'s bias correction from this state's first update. Schedules go on.

    Fresh moments at a late step would make Adam's next steps several times too large. Use it
    for a group that is unfrozen, or a rule that is switched, in the middle of a run.

    >>> opt_init, opt_update, get_params = minopt.restarted(minopt.adam(1.0))
    >>> print(get_params(opt_update(5000, 7.0, opt_init(0.0))).round(3))
    -1.0
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        return inner.init(params), {"since_restart": jnp.int32(0)}

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        age = own["since_restart"]
        return inner.update(age, grads, state), {"since_restart": ops.increment(age)}

    return init, update
