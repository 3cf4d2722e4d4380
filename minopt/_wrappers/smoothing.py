"""Moving averages: of the gradients, and of the weights."""

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops


@kit.wrapper(elementwise=True, slots=("trace",), roles=dict(trace="moment"), sparse=True, pure=True)
def trace(
    inner: kit.Inner,
    decay: kit.PerLeaf[kit.Fraction],
    nesterov: kit.Flag = False,
    accumulator_dtype: kit.DType = None,
) -> kit.WrapperPair:
    """Gives `inner` the trace `tr = g + decay·tr`, or `g + decay·tr` with `nesterov`.

    The trace is stored in `accumulator_dtype`, by default float32 at least.

    >>> opt_init, opt_update, get_params = minopt.trace(minopt.sgd(1.0), 0.5)
    >>> print(get_params(opt_update(1, 1.0, opt_update(0, 1.0, opt_init(0.0)))))
    -2.5
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        tr = jax.tree.map(lambda x: ops.zeros(x, accumulator_dtype), params)
        return inner.init(params), {"trace": tr}

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        def advance(tr: kit.Params) -> kit.Params:
            return jax.tree.map(lambda g, d, t: g + d * t, grads, decay, tr)

        tr = advance(own["trace"])
        return inner.update(i, advance(tr) if nesterov else tr, state), {"trace": tr}

    return init, update


@kit.wrapper(elementwise=True, slots=("ema",), roles=dict(ema="moment", count="count"), pure=True)
def ema(
    inner: kit.Inner,
    decay: kit.PerLeaf[kit.Fraction],
    debias: kit.Flag = True,
    accumulator_dtype: kit.DType = None,
) -> kit.WrapperPair:
    """Gives `inner` `e = decay·e + (1 - decay) g`, over `1 - decay^count` with `debias`.

    The average is stored in `accumulator_dtype`, by default float32 at least.

    >>> opt_init, opt_update, get_params = minopt.ema(minopt.sgd(1.0), 0.75, debias=False)
    >>> print(get_params(opt_update(0, 4.0, opt_init(0.0))))
    -1.0
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        e = jax.tree.map(lambda x: ops.zeros(x, accumulator_dtype), params)
        return inner.init(params), {"ema": e, "count": jnp.int32(0)}

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        e, t = jax.tree.map(ops.average, own["ema"], grads, decay), ops.count(own["count"])
        smoothed = jax.tree.map(lambda e, d: 1 / ops.bias(d, t) * e, e, decay) if debias else e
        return inner.update(i, smoothed, state), {"ema": e, "count": ops.increment(own["count"])}

    return init, update


@kit.wrapper(
    elementwise=True, slots=("average",), evaluate="average", lasting=("average",), pure=True
)
def average_params(inner: kit.Inner, decay: kit.PerLeaf[kit.Fraction] = 0.999) -> kit.WrapperPair:
    """Keeps `a = decay·a + (1 - decay) x` of `inner`'s weights, for `eval_params`.

    >>> opt_init, opt_update, get_params = minopt.average_params(minopt.sgd(1.0), 0.75)
    >>> state = opt_update(0, 4.0, opt_init(0.0))
    >>> print(get_params(state), minopt.eval_params(state))
    -4.0 -1.0
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        state = inner.init(params)
        return state, {"average": inner.params(state, frozen=False)}

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        state = inner.update(i, grads, state)
        x = inner.params(state, frozen=False)
        # In this form, a weight that stands still keeps its average exactly.
        a = {
            key: ops.add(a, (1 - decay[key]) * (x[key] - a), inner.call_count)
            for key, a in own["average"].items()
        }
        return state, {"average": a}

    return init, update
