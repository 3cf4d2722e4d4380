"""Moving averages: of the gradients, and of the weights."""

from typing import Any

import jax

from .._base.types import Buffers, Hyper, Step
from .._declare import DTYPE, FLAG, FRACTION, own_wrapper
from .._lift.wrapper import Inner, Own, WrapperPair
from .._rules.common import average, bias, count, zeros
from .._state.node import Node
from .counting import increment, new_counter


@own_wrapper(dict(decay=FRACTION, nesterov=FLAG, accumulator_dtype=DTYPE), slots=("trace",))
def trace(
    inner: Inner, decay: Hyper, nesterov: bool = False, accumulator_dtype: Any = None
) -> WrapperPair:
    """Gives `inner` the trace `tr = g + decay·tr`, or `g + decay·tr` with `nesterov`.

    The trace is stored in `accumulator_dtype`, by default float32 at least.

    >>> opt_init, opt_update, get_params = minopt.trace(minopt.sgd(1.0), 0.5)
    >>> print(get_params(opt_update(1, 1.0, opt_update(0, 1.0, opt_init(0.0)))))
    -2.5
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        tr = jax.tree.map(lambda x: zeros(x, accumulator_dtype), params)
        return inner.init(params), {"trace": tr}

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        def advance(tr: Buffers) -> Buffers:
            return jax.tree.map(lambda g, d, t: g + d * t, grads, decay, tr)

        tr = advance(own["trace"])
        return inner.update(i, advance(tr) if nesterov else tr, state), {"trace": tr}

    return init, update


@own_wrapper(dict(decay=FRACTION, debias=FLAG, accumulator_dtype=DTYPE), slots=("ema",))
def ema(
    inner: Inner, decay: Hyper, debias: bool = True, accumulator_dtype: Any = None
) -> WrapperPair:
    """Gives `inner` `e = decay·e + (1 - decay) g`, over `1 - decay^count` with `debias`.

    The average is stored in `accumulator_dtype`, by default float32 at least.

    >>> opt_init, opt_update, get_params = minopt.ema(minopt.sgd(1.0), 0.75, debias=False)
    >>> print(get_params(opt_update(0, 4.0, opt_init(0.0))))
    -1.0
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        e = jax.tree.map(lambda x: zeros(x, accumulator_dtype), params)
        return inner.init(params), {"ema": e, "count": new_counter()}

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        e, t = jax.tree.map(average, own["ema"], grads, decay), count(own["count"])
        smoothed = jax.tree.map(lambda e, d: 1 / bias(d, t) * e, e, decay) if debias else e
        return inner.update(i, smoothed, state), {"ema": e, "count": increment(own["count"])}

    return init, update


@own_wrapper(dict(decay=FRACTION), slots=("average",), evaluate="average", lasting=("average",))
def average_params(inner: Inner, decay: Hyper = 0.999) -> WrapperPair:
    """Keeps `a = decay·a + (1 - decay) x` of `inner`'s weights, for `eval_params`.

    >>> opt_init, opt_update, get_params = minopt.average_params(minopt.sgd(1.0), 0.75)
    >>> state = opt_update(0, 4.0, opt_init(0.0))
    >>> print(get_params(state), minopt.eval_params(state))
    -4.0 -1.0
    """

    def init(params: Buffers) -> tuple[Node, Own]:
        state = inner.init(params)
        return state, {"average": inner.params(state, frozen=False)}

    def update(i: Step, grads: Buffers, state: Node, own: Own) -> tuple[Node, Own]:
        state = inner.update(i, grads, state)
        x = inner.params(state, frozen=False)
        # In this form, a weight that stands still keeps its average exactly.
        a = {key: a + (1 - decay[key]) * (x[key] - a) for key, a in own["average"].items()}
        return state, {"average": a}

    return init, update
