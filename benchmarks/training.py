"""Runs of the character model, for time_to_loss.py and tune_rules.py.

A rule is compiled once, with its settings and the length of its schedule as arguments. All rules
share one program for the gradient. Compiled together with a rule, the model's own part of a step
can take a tenth more or less.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from peers import optax_triple

import minopt
from examples import char_model, tuned

Settings = dict[str, float]

BATCH, STRIDE = 16, 20
TRAINING, HELD_OUT = char_model.load_text()
HELD_OUT = char_model.windows(HELD_OUT, 256, seed=0)
loss, gradient = jax.jit(char_model.loss), jax.jit(jax.grad(char_model.loss))


def optax_optimizer(name: str, s: Settings, steps: int) -> tuple[Any, Any, Any]:
    """optax's rule with all that `tuned.make_optimizer` gives. Its state ends with the average."""
    size, adam_size = (tuned.schedule(s[key], s, steps) for key in ("step_size", "adam_step_size"))
    if name == "optax_adamw":
        rest = optax.adamw(adam_size, s["b1"], s["adam_b2"], weight_decay=0.0)
        matrices = optax.adamw(size, s["b1"], s["adam_b2"], weight_decay=s["weight_decay"])
        groups = {"matrices": matrices, "ends": rest, "gains": rest}
        rule = optax.partition(groups, char_model.labels)
    else:
        numbers = optax.contrib.MuonDimensionNumbers(reduction_axis=0, output_axis=-1)
        axes = minopt.by_path({"^ends/": False, "/gains/": False}, default=True)

        def muon(beta: Any) -> Any:
            return optax.contrib.muon(
                size,
                beta=beta,
                weight_decay=s["weight_decay"],
                adam_b2=s["adam_b2"],
                adam_learning_rate=adam_size,
                muon_weight_dimension_numbers=jax.tree.map(
                    lambda is_matrix: numbers if is_matrix else None, axes(tuned.init(0))
                ),
            )

        rule = optax.inject_hyperparams(muon)(tuned.momentum(s))
    init, update, _ = optax_triple(optax.chain(optax.clip_by_global_norm(1.0), rule))

    def update_and_average(i: int, grads: Any, state: Any) -> Any:
        params, inner = update(i, grads, state[:2])
        return params, inner, optax.incremental_update(params, state[2], 1 - s["average"])

    return lambda params: (*init(params), params), update_and_average, lambda state: state[0]


def make_optimizer(name: str, s: Settings, steps: int) -> tuple[Any, Any, Any]:
    return (optax_optimizer if name.startswith("optax") else tuned.make_optimizer)(name, s, steps)


@functools.cache
def compiled(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A rule's `init` and `update`. Both give the weights and the state."""

    def init(params: Any, s: Settings) -> Any:
        return params, make_optimizer(name, s, tuned.STEPS)[0](params)

    def update(i: int, grads: Any, state: Any, s: Settings, steps: int) -> Any:
        _, update, get_params = make_optimizer(name, s, steps)
        state = update(i, grads, state)
        return get_params(state), state

    return jax.jit(init), jax.jit(update, donate_argnums=2)


class Run:
    """One rule on one seed. Schedules of several lengths share the steps before their cooldown."""

    def __init__(self, name: str, settings: Settings, seed: int) -> None:
        self.name, self.seed, self.cooldown = name, seed, settings["cooldown"]
        self.settings = jax.tree.map(jnp.float32, settings)
        init, self.update = compiled(name)
        self.kept = {(0, 0): init(tuned.init(seed), self.settings)}

    def state(self, count: int, steps: int) -> Any:
        """The weights and the state after `count` of `steps`, both multiples of `STRIDE`."""
        key = count, steps if count > (1 - self.cooldown) * steps else 0
        if key not in self.kept:
            params, state = jax.tree.map(jnp.copy, self.state(count - STRIDE, steps))
            for i in range(count - STRIDE, count):
                batch = char_model.windows(TRAINING, BATCH, (self.seed, i))
                params, state = self.update(i, gradient(params, batch), state, self.settings, steps)
            self.kept[key] = jax.block_until_ready((params, state))
        return self.kept[key]

    def loss(self, count: int, steps: int) -> float:
        """The held-out loss of that state's averaged weights."""
        _, state = self.state(count, steps)
        averaged = state[2] if self.name.startswith("optax") else minopt.eval_params(state)
        return float(loss(averaged, HELD_OUT))
