"""The optimizers behind `golden/v2`: all that the third release added.

Change them only by the changelog's upgrade steps. The stored pickles name this module and its
functions.
"""

import sys
from typing import NamedTuple

import golden_cases
import jax
import jax.numpy as jnp
from golden_additions import LARGE, STACKED, Shaped
from golden_cases import HALF, LABELS, MASK, SAVED_AT, Case

import minopt
from minopt import kit

sys.modules["golden_third"] = sys.modules[__name__]  # Its name in the stored pickles.


@kit.optimizer(
    elementwise=True,
    slots=("params", "m", "anchor", "lag", "way", "total"),
    roles=dict(m="moment", anchor="point", lag="offset", way="travel", total="exact"),
    evaluate="lag",
    lasting=("total",),
)
def every_role(size: kit.Rate, beta: kit.Fraction = 0.5):
    def init(x):
        return x, jnp.zeros_like(x), x, jnp.zeros_like(x), jnp.zeros_like(x), jnp.zeros_like(x)

    def update(i, g, slots):
        x, m, anchor, lag, way, total = slots
        m = beta * m + g + 0.1 * (x - anchor)
        return x - size * m, m, anchor, (lag + size * m) / 2, way - size * m, total + g

    return init, update, kit.first_slot


@kit.optimizer(slots=("params", "first_draw"))
def noisy_rule(size: kit.Rate, seed: kit.Seed = 0):
    def update(i, g, slots):
        x, first_draw = slots
        return x - size * (g + jax.random.uniform(seed, x.shape)), first_draw

    return lambda x: (x, jax.random.uniform(seed, (2,))), update, kit.first_slot


@kit.wrapper  # The release had roles=dict(calls="age") here.
def noisy_wrapper(inner, seed: kit.Seed = 0):
    def update(i, grads, state, own):
        grads = jax.tree.map(lambda g: g * jax.random.uniform(seed), grads)
        return inner.update(own["calls"], grads, state), {"calls": own["calls"] + 1}

    return lambda params: (inner.init(params), {"calls": 0}), update


def in_small_box(params):
    return jax.tree.map(lambda x: x.clip(-0.7, 0.7), params)


CUSTOM = {f.__name__: f for f in (every_role, noisy_rule, noisy_wrapper, in_small_box)}


class WithLoss(NamedTuple):
    """A case whose updates are given a loss."""

    opt: minopt.Optimizer

    def params(self):
        return Case(self.opt).params()

    def train(self, state, start, end):
        def update(i, grads, state):
            return self.opt.update_fn(i, grads, state, loss=1 / (i + 1))

        return Case(self.opt).train(state, start, end, update)


def schedules():
    return {}


def cases():
    m, rate = minopt, golden_cases.schedules()["cosine_decay"]
    heavy, axes = m.momentum(0.1, 0.9), {"w": "bio", "k": "ioo", "b": None}
    by_loss = m.sgd(m.product(0.1, m.given("loss")))
    return {
        "roles": Case(m.lookahead(every_role(rate), 2, reset_state=True)),
        "roles_projected": Case(m.projected(every_role(0.1), in_small_box)),
        "roles_compact": Shaped(m.compact(every_role(0.1), weights=16), LARGE, "bfloat16"),
        "seed": Case(noisy_wrapper(noisy_rule(0.1, seed=7), seed=2**32 - 1)),
        "seed_per_matrix": Shaped(m.per_matrix(noisy_rule(0.1, seed=3), axes), STACKED),
        "given": WithLoss(by_loss),
        "given_accumulated": WithLoss(m.accumulate(by_loss, 2, skip=m.skip_not_finite)),
        "decayed": Case(m.decayed(heavy, m.product(rate, 0.5), MASK, coupled=False)),
        "decayed_coupled": Case(m.decayed(heavy, 0.1, coupled=True), HALF),
        "projected": Case(m.projected(m.lookahead(heavy, 2), in_small_box)),
        "per_matrix": Shaped(m.per_matrix(m.sm3(0.1), axes | {"b": "bo"}), STACKED),
        "per_matrix_otherwise": Shaped(m.per_matrix(m.lamb(0.1), axes, heavy), STACKED),
        "ns_dtype": Shaped(m.muon(0.1, axes=axes, ns_dtype="bfloat16"), STACKED),
    }


def like_params():
    return {name: cases()[name] for name in ("roles", "per_matrix_otherwise")}


def version_2_files():
    """For each kind of file of version 2: a case, the state to save, and `save`'s `frozen`."""
    m, averaged = minopt, minopt.average_params(minopt.momentum(0.1, 0.9), 0.8)
    groups = {"matrix": averaged, "other": m.sgd(0.1), "keep": m.frozen()}
    before = Case(m.partition(groups, LABELS), HALF)
    trained = before.train(before.opt.init_fn(before.params()), 0, SAVED_AT)
    after = Case(m.partition(groups, LABELS | {"w": "keep"}), HALF)
    carried = m.carry_over(trained, after.opt.init_fn(before.opt.params_fn(trained)))
    return {
        "frozen_left_out": (before, trained, False),
        "evaluated": (after, carried, True),
        "evaluated_and_frozen_left_out": (after, carried, False),
    }
