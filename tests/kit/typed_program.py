"""What a user's type checker sees. `make lint` fails on a needless ignore, or on an error."""

import jax.numpy as jnp

import minopt
from minopt import kit


@kit.optimizer(elementwise=True, slots=("params",))
def descent(step_size: kit.Rate, ascend: kit.Flag = False) -> kit.ArrayTriple:
    return lambda x: x, lambda i, g, x: x + (1 if ascend else -1) * step_size * g, lambda x: x


@kit.wrapper
def same(inner: kit.Inner, decay: kit.PerLeaf[kit.Fraction] = 0.5) -> kit.WrapperPair:
    return lambda x: (inner.init(x), {}), lambda i, g, s, own: (inner.update(i, g, s), own)


def accepted() -> None:
    adam: minopt.Optimizer = minopt.adam(minopt.cosine_decay(1e-3, 10), b1=minopt.given("b1"))
    opt = minopt.accumulate(inner=same(adam, decay=0.9), every=lambda n: 2, skip=None)
    opt = minopt.compact(minopt.partition({"a": opt, "b": descent(0.1)}, "a"), moments=8)
    opt_init, opt_update, get_params = minopt.lookahead((opt[0], opt[1], opt[2]))
    get_params(opt_update(0, jnp.ones(2), opt_init(jnp.ones(2)), b1=0.9))


def refused(opt: minopt.Optimizer) -> None:
    minopt.adam(1e-3, beta=0.9)  # type: ignore[call-arg]
    minopt.adam()  # type: ignore[call-arg]
    minopt.lookahead(opt, period=3)  # type: ignore[call-arg]
    minopt.lookahead(opt, "3")  # type: ignore[arg-type]
    minopt.compact(opt, bits=8)  # type: ignore[call-arg]
    minopt.cosine_decay(0.1, steps=3)  # type: ignore[call-arg]
    minopt.adjustable("rate")  # type: ignore[call-arg]
    descent(0.1, ascend="yes")  # type: ignore[arg-type]
    same(opt, rate=1)  # type: ignore[call-arg]
