"""Gradient descent, plain and with momentum."""

import jax.numpy as jnp

from minopt import kit


@kit.optimizer(elementwise=True, slots=("params",), reads_count=False, pure=True)
def sgd(step_size: kit.Rate) -> kit.ArrayTriple:
    """Gradient descent: `x -= step_size g`.

    >>> opt_init, opt_update, get_params = minopt.sgd(0.5)
    >>> print(get_params(opt_update(0, 2.0, opt_init(3.0))))
    2.0
    """

    def update(i: kit.Step, g: kit.Array, x: kit.Array) -> kit.Array:
        return x - step_size * g

    return lambda x: x, update, lambda x: x


_rule_with_velocity = kit.optimizer(
    elementwise=True,
    slots=("params", "velocity"),
    roles=dict(velocity="moment"),
    reads_count=False,
    pure=True,
)


def _init_velocity(x: kit.Array) -> kit.Slots:
    """Returns the first slots of a momentum rule: the weights, and a velocity of zero."""
    return x, jnp.zeros_like(x)


@_rule_with_velocity
def momentum(step_size: kit.Rate, mass: kit.Number) -> kit.ArrayTriple:
    """Heavy-ball descent (Polyak, 1964).

    `velocity = mass·velocity + g`, then `x -= step_size velocity`.

    >>> opt_init, opt_update, get_params = minopt.momentum(0.5, 0.9)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    2.000
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, velocity = slots
        velocity = mass * velocity + g
        return x - step_size * velocity, velocity

    return _init_velocity, update, kit.first_slot


@_rule_with_velocity
def nesterov(step_size: kit.Rate, mass: kit.Number) -> kit.ArrayTriple:
    """Nesterov's momentum (as in Sutskever et al., 2013).

    `velocity = mass·velocity + g`, then `x -= step_size (mass·velocity + g)`.

    >>> opt_init, opt_update, get_params = minopt.nesterov(0.5, 0.5)
    >>> print(f"{get_params(opt_update(0, 2.0, opt_init(3.0))):.3f}")
    1.500
    """

    def update(i: kit.Step, g: kit.Array, slots: kit.Slots) -> kit.Slots:
        x, velocity = slots
        velocity = mass * velocity + g
        return x - step_size * (mass * velocity + g), velocity

    return _init_velocity, update, kit.first_slot
