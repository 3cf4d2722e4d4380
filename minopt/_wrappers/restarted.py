"""Bias correction for a state that starts in the middle of a run."""

from .._base.types import Buffers, Step
from .._declare import own_wrapper
from .._lift.wrapper import Inner, Own, WrapperPair
from .._state.node import Node
from .counting import increment, new_counter


@own_wrapper({})
def restarted(inner: Inner) -> WrapperPair:
    """Counts `inner`'s bias correction from this state's first update. Schedules go on.

    Fresh moments at a late step would make Adam's next steps several times too large. Use it
    for a group that is unfrozen, or a rule that is switched, in the middle of a run.

    >>> opt_init, opt_update, get_params = minopt.restarted(minopt.adam(1.0))
    >>> print(get_params(opt_update(5000, 7.0, opt_init(0.0))).round(3))
    -1.0
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        return inner.init(params), {"since_restart": new_counter()}

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        age = own["since_restart"]
        return inner.update(age, grads, state), {"since_restart": increment(age)}

    return init, update
