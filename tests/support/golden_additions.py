"""The optimizers behind `golden/v1-additions`: all that the second release added.

Change them only by the changelog's upgrade steps. The stored pickles name this module and its
functions.
"""

from typing import NamedTuple

import golden_cases
import jax
import jax.numpy as jnp
from golden_cases import HALF, MASK, Case, restarted, waves

import minopt
from minopt import kit


@minopt.optimizer(elementwise=True, slots=("params", "m", "seen"))
def declared_rule(size: kit.Number, beta: kit.Number = 0.5):
    def update(i, g, slots):
        x, m, seen = slots
        m = beta * m + g
        return x - size * m / (seen + 1), m, seen + 1

    return lambda x: (x, jnp.zeros_like(x), 0.0), update, lambda slots: slots[0]


@minopt.optimizer(whole_tree=True, slots=("params", "m"), counters=("total",))
def tree_rule(size: kit.PerLeaf[kit.Number]):
    def update(i, grads, state):
        x, m, total = state
        m = jax.tree.map(lambda m, g: m / 2 + g, m, grads)
        total += minopt.l2_norm(grads)
        return jax.tree.map(lambda x, m, s: x - s * m / total, x, m, size), m, total

    return lambda x: (x, jax.tree.map(jnp.zeros_like, x), 1.0), update, lambda state: state[0]


@minopt.wrapper(slots=("mean",), evaluate="mean", lasting=("calls",), clock="calls")
def users_wrapper(inner, share: kit.Number = 0.25):
    def init(params):
        return inner.init(params), {"mean": params, "calls": 0, "norms": {"a": 0.0, "b": 0.0}}

    def update(i, grads, state, own):
        state = inner.update(i, grads, state)
        mean = jax.tree.map(lambda a, x: a + share * (x - a), own["mean"], inner.params(state))
        norms = {"a": minopt.l2_norm(grads), "b": minopt.l2_norm(mean)}
        return state, {"mean": mean, "calls": own["calls"] + 1, "norms": norms}

    return init, update


def by_size(params):
    return jax.tree.map(lambda x: 1 / (1 + x.size), params)


CUSTOM = {f.__name__: f for f in (declared_rule, tree_rule, users_wrapper, by_size)}


class Shaped(NamedTuple):
    """A case with leaves of other shapes."""

    opt: minopt.Optimizer
    shapes: dict
    dtype: str = "float32"

    def tree(self, phase):
        # A large leaf repeats a few rows, so that its files compress.
        return {
            name: jnp.resize(waves((min(shape[0], 4), *shape[1:]), phase, self.dtype), shape)
            for name, shape in self.shapes.items()
        }

    def params(self):
        return self.tree(0.0)

    def train(self, state, start, end, update=None):
        for i in range(start, end):
            state = (update or self.opt.update_fn)(i, self.tree(i + 1.0), state)
        return state


def quartic(params):
    return sum(jnp.sum((x - 0.3) ** 4 + x**2) for x in jax.tree.leaves(params))


CUSTOM["quartic"] = quartic
LARGE = {"w": (257, 32), "b": (3,)}
STACKED = {"w": (2, 3, 3), "k": (3, 2, 2), "b": (2, 3)}
AXES = {"w": "bio", "k": "ioo", "b": None}


def schedules():
    return {"product": minopt.product(golden_cases.schedules()["warmup"], 0.5)}


def cases():
    m, rate = minopt, golden_cases.schedules()["cosine_decay"]
    adam, heavy = m.adam(0.1), m.momentum(0.1, 0.9)
    entries = {"w": waves((3, 1), 0.0) ** 2, "rest": 0.5}
    soap = m.soap(0.1, precondition_frequency=3, axes={"w": "bio", "b": None})
    return {
        "compact_16": Shaped(m.compact(adam, weights=16), LARGE, "bfloat16"),
        "compact_8": Shaped(m.compact(m.lookahead(heavy, 2), moments=8, seed=3), LARGE),
        "guarded": Case(m.guarded(m.adam(rate))),
        "monitored": Case(m.monitored(heavy)),
        "restarted": Case(restarted(adam)),
        "adjustable": Case(m.adam(m.product(rate, m.adjustable("scale", 0.5)), b1=rate)),
        "per_leaf": Case(m.momentum(m.per_leaf(entries), m.per_leaf(by_size))),
        "radam": Case(m.radam(0.1, b2=0.9, threshold=4.5)),
        "lamb": Case(m.lamb(0.1, weight_decay=0.3, mask=MASK)),
        "ademamix": Case(m.ademamix(0.1, b3=0.9)),
        "prodigy": Case(m.prodigy(estim_lr0=0.5, betas=(rate, 0.9))),
        "lbfgs": Case(m.lbfgs(quartic, history=2)),
        "schedule_free_mask": Case(m.schedule_free_adamw(0.1, 2, weight_decay=0.3, mask=MASK)),
        "muon_axes": Shaped(m.muon(0.1, axes=AXES), STACKED),
        "soap_axes": Shaped(soap, {"w": (2, 3, 3), "b": (2, 3)}),
        "declared_rule": Case(declared_rule(rate, beta=m.adjustable("beta", 0.3))),
        "tree_rule": Case(tree_rule(m.per_leaf(by_size))),
        "users_wrapper": Case(users_wrapper(m.sgd(rate))),
        "half_wrapped": Case(m.guarded(m.monitored(restarted(adam))), HALF),
    }


def like_params():
    """Optimizers for `to_optax`, whose states Flax and Orbax store by key."""
    return {name: cases()[name] for name in ("adjustable", "half_wrapped", "compact_8")}
