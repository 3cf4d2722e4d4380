"""`to_numpyro`: a triple as an optimizer of NumPyro."""

from typing import Any

import jax.numpy as jnp
from jax.example_libraries import optimizers

from .._numerics.types import Params, State, Step, Updates
from .._triple.triple import Optimizer, accepted_keywords


class _NumPyroTriple(optimizers.Optimizer):
    """SVI converts JAX's class. SteinVI does not, and calls these methods."""

    def init(self, params: Params) -> tuple[Step, State]:
        return jnp.array(0), self.init_fn(params)

    def update(self, grads: Updates, state: tuple[Step, State], value: Any = None) -> Any:
        given = {} if value is None else accepted_keywords(self.update_fn, loss=value)
        return state[0] + 1, self.update_fn(state[0], grads, state[1], **given)

    def get_params(self, state: tuple[Step, State]) -> Params:
        return self.params_fn(state[1])


def to_numpyro(opt: Optimizer) -> Any:
    """The triple `opt` as the `optim` of NumPyro's `SVI` or `SteinVI`. They supply `given("loss")`.

    >>> optim = minopt.interop.to_numpyro(minopt.sgd(0.5))
    >>> print(optim.get_params(optim.update(2.0, optim.init(3.0))))
    2.0
    """
    if not accepted_keywords(opt[1], loss=None):
        return _NumPyroTriple(*opt)
    from numpyro.optim import _NumPyroOptim

    class WithLoss(_NumPyroTriple, _NumPyroOptim):
        """SVI passes the loss only to an instance of NumPyro's own class."""

        __init__ = object.__init__

        def __reduce__(self) -> tuple[Any, ...]:
            return to_numpyro, (opt,)

    return WithLoss(*opt)
