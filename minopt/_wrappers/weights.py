"""Wrappers that move the weights after each update, and remember nothing."""

from typing import Annotated, Any

import jax

from minopt import kit
from minopt.kit import ops


def _check_coupled(name: str, value: Any) -> bool:
    """Returns the flag, or raises if it was left out: the two meanings differ by the step size."""
    if value not in (True, False):
        raise TypeError(
            "decayed must be told which decay is meant. For torch's weight_decay, which is added "
            "to the gradient, write decayed(opt, decay, coupled=True). For AdamW's, write "
            "decayed(opt, product(step_size, decay), coupled=False)"
        )
    return bool(value)


@kit.wrapper(elementwise=True, sparse=True, pure=True)
def decayed(
    inner: kit.Inner,
    decay: kit.PerLeaf[kit.Number],
    mask: kit.Mask = None,
    *,
    coupled: Annotated[kit.Flag, kit.Argument(check=_check_coupled)] = ...,  # type: ignore[assignment]
) -> kit.WrapperPair:
    """Weight decay for any rule, by the term `decay` times the weights.

    Args:
        mask: as in `adamw`.
        coupled: it must be given. True adds the term to the gradient of `inner`, as torch's SGD
            does. False takes it straight off the weights, so it must be inside `accumulate` and
            `guarded`. Around `adam(r)`, the decay `product(r, w)` is then `adamw`'s decay `w`.

    >>> opt_init, opt_update, get_params = minopt.decayed(minopt.sgd(1.0), 0.25, coupled=False)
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
        for name in inner.makers_with("clock"):
            raise TypeError(
                f"decayed would act even at the calls in which {name} makes no update: write "
                f"{name}(decayed(...)). carry_over converts a state"
            )
        for name in inner.makers_with("offset"):
            raise TypeError(
                f"decayed would shrink the weights of {name} and their average at once, which is a "
                f"stronger decay than the rule's own: write {name}(..., weight_decay=...)"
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
