"""Wrappers that move the weights after each update, and remember nothing."""

import jax

from ..kit import (
    Flag,
    Function,
    Inner,
    Mask,
    Number,
    Own,
    Params,
    PerLeaf,
    State,
    Step,
    WrapperPair,
    wrapper,
)
from ..kit.ops import decay_term


@wrapper(elementwise=True, sparse=True, pure=True)
def decayed(
    inner: Inner, decay: PerLeaf[Number], mask: Mask = None, *, coupled: Flag = False
) -> WrapperPair:
    """Weight decay for any rule: takes `decay` times the old weights off the new ones.

    So `decayed(adam(r), product(r, w))` is `adamw(r, weight_decay=w)`. It acts at every call, so
    put it inside `accumulate` and `guarded`.

    Args:
        mask: as in `adamw`.
        coupled: adds that term to the gradient of `inner` instead, as torch's SGD does.

    >>> opt_init, opt_update, get_params = minopt.decayed(minopt.sgd(1.0), 0.25)
    >>> print(get_params(opt_update(0, 1.0, opt_init(8.0))))
    5.0
    """

    def update(i: Step, grads: Params, state: State, own: Own) -> tuple[State, Own]:
        old = inner.params(state, frozen=False)
        terms = {key: decay_term(x, decay[key], mask and mask[key]) for key, x in old.items()}
        if coupled:
            return inner.update(i, {k: g + terms.get(k, 0) for k, g in grads.items()}, state), own
        change = {key: -term for key, term in terms.items() if not isinstance(term, int)}
        return inner.shift(inner.update(i, grads, state), change), own

    return lambda params: (inner.init(params), {}), update


@wrapper(pure=True)
def projected(inner: Inner, project: Function) -> WrapperPair:
    """Applies `project(params)` after each update of `inner`.

    It is applied to slow and averaged weights too. So from a start inside a convex set, both
    `get_params` and `eval_params` stay inside. The constrained minimum is reached by `sgd` on any
    convex set, and by elementwise rules on a box.

    >>> opt = minopt.projected(minopt.sgd(1.0), lambda x: x.clip(0, 1))
    >>> print(opt.params_fn(opt.update_fn(0, jnp.array([2.0, 0.25]), opt.init_fn(jnp.ones(2)))))
    [0.   0.75]
    """

    def init(params: Params) -> tuple[State, Own]:
        state = inner.init(params)
        jax.eval_shape(lambda: inner.map_points(state, project))  # Fails now if it must.
        return state, {}

    def update(i: Step, grads: Params, state: State, own: Own) -> tuple[State, Own]:
        return inner.map_points(inner.update(i, grads, state), project), own

    return init, update
