"""Wrappers that move the weights after each update, and remember nothing."""

import jax

from minopt import kit
from minopt.kit import ops


@kit.wrapper(elementwise=True, sparse=True, pure=True)
def decayed(
    inner: kit.Inner,
    decay: kit.PerLeaf[kit.Number],
    mask: kit.Mask = None,
    *,
    coupled: kit.Flag = False,
) -> kit.WrapperPair:
    """Weight decay for any rule: takes `decay` times the old weights off the new ones.

    So `decayed(adam(r), product(r, w))` is `adamw(r, weight_decay=w)`. It acts at every call, so
    it must be inside `accumulate` and `guarded`.

    Args:
        mask: as in `adamw`.
        coupled: adds that term to the gradient of `inner` instead, as torch's SGD does.

    >>> opt_init, opt_update, get_params = minopt.decayed(minopt.sgd(1.0), 0.25)
    >>> print(get_params(opt_update(0, 1.0, opt_init(8.0))))
    5.0
    """

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        old = inner.params(state, frozen=False)
        terms = {key: ops.decay_term(x, decay[key], mask and mask[key]) for key, x in old.items()}
        if coupled:
            return inner.update(i, {k: g + terms.get(k, 0) for k, g in grads.items()}, state), own
        for name in inner.skipping:
            raise TypeError(
                f"decayed would act even at the calls in which {name} makes no update: write "
                f"{name}(decayed(...)). carry_over converts a state"
            )
        change = {key: -term for key, term in terms.items() if not isinstance(term, int)}
        return inner.shift(inner.update(i, grads, state), change), own

    return lambda params: (inner.init(params), {}), update


@kit.wrapper(pure=True)
def projected(inner: kit.Inner, project: kit.Function) -> kit.WrapperPair:
    """Applies `project(params)` after each update of `inner`.

    It is applied to slow and averaged weights too. So from a start inside a convex set, both
    `get_params` and `eval_params` stay inside. The constrained minimum is reached by `sgd` on any
    convex set, and by elementwise rules on a box.

    >>> opt = minopt.projected(minopt.sgd(1.0), lambda x: x.clip(0, 1))
    >>> print(opt.params_fn(opt.update_fn(0, jnp.array([2.0, 0.25]), opt.init_fn(jnp.ones(2)))))
    [0.   0.75]
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        state = inner.init(params)
        jax.eval_shape(lambda: inner.map_points(state, project))  # Fails now if it must.
        return state, {}

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        return inner.map_points(inner.update(i, grads, state), project), own

    return init, update
