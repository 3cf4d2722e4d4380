"""The optimizers behind `golden/v3`, which 0.2.0 wrote: the first states with counts.

Change them only by the changelog's upgrade steps. The stored pickles name this module and its
functions.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from golden_additions import LARGE, STACKED, Shaped
from golden_cases import HALF, LABELS, SAVED_AT, Case
from golden_v2_additions import Late

import minopt
from minopt import kit


@kit.wrapper(clock="ticks")
def clocked_wrapper(inner, share: kit.Fraction = 0.5):
    def update(i, grads, state, own):
        grads = jax.tree.map(lambda g: share * g, grads)
        return inner.update(i, grads, state), {"ticks": own["ticks"] + 1}

    return lambda params: (inner.init(params), {"ticks": 0}), update


CUSTOM = {"clocked_wrapper": clocked_wrapper}


class Prepared(NamedTuple):
    """A case whose saved state is `prepare(fresh)`, which has not been updated yet."""

    opt: minopt.Optimizer
    prepare: Callable = lambda state: state

    def params(self):
        return Case(self.opt).params()

    def train(self, state, start, end, update=None):
        if end <= SAVED_AT:
            return self.prepare(state)
        return Case(self.opt).train(state, start, end, update)


def schedules():
    return {"cosine_decay": minopt.cosine_decay(0.1, 9, final_step_size=0.01)}


RATE = minopt.exponential_decay(0.1, 50, 0.5)
ADAM = minopt.adam(RATE)


def counting_cases():
    m = minopt
    groups = {"matrix": m.guarded(ADAM), "other": m.adamax(RATE), "keep": m.frozen()}
    return {
        "adam": Late(ADAM, 100, dtypes=HALF),
        "skipped": Late(m.guarded(ADAM), bad=1),
        "late_window": Late(m.accumulate(ADAM, 2), 100),
        "both_skip": Late(m.accumulate(m.guarded(ADAM), 2, skip=m.skip_not_finite), bad=2),
        "resetting": Late(m.lookahead(ADAM, 2, reset_state=True), 100),
        "averaged_groups": Late(m.average_params(m.partition(groups, LABELS), 0.8)),
    }


def carried_from_adam(like):
    case = Case(ADAM)
    return minopt.carry_over(case.train(ADAM.init_fn(case.params()), 0, SAVED_AT), like)


def with_foreign_moments(state):
    ones = jax.tree.map(jnp.ones_like, minopt.get_slot(state, "m"))
    return minopt.set_slot(minopt.set_slot(state, "m", ones), "v", ones)


def cases():
    m = minopt
    axes = m.by_path({"^w$": "bio", "^k$": "ioo"}, default=None)
    sizes = m.per_leaf(m.by_path({"^w$": 0.1}, default=0.01))
    labels = m.by_path({"^w$": "matrix"}, default="other")
    return counting_cases() | {
        "fresh_clocks": Prepared(m.guarded(m.accumulate(ADAM, 2))),
        "carried_clock": Prepared(m.guarded(ADAM), carried_from_adam),
        "unknown_count": Prepared(ADAM, with_foreign_moments),
        "users_clock": Late(clocked_wrapper(ADAM)),
        "muon_by_path": Shaped(m.muon(0.1, axes=axes), STACKED),
        "soap_by_path": Shaped(m.soap(0.1, precondition_frequency=3, axes=axes), STACKED),
        "groups_by_path": Case(m.partition({"matrix": m.lion(0.1), "other": ADAM}, labels)),
        "sizes_by_path": Case(m.decayed(m.momentum(sizes, 0.9), 0.1, coupled=False)),
        "compact_weights": Shaped(m.compact(ADAM, weights=16), LARGE, "bfloat16"),
        "compact_moments": Shaped(m.compact(ADAM, moments=8, seed=3), LARGE),
    }


def like_params():
    return {name: cases()[name] for name in ("both_skip", "muon_by_path", "compact_moments")}
