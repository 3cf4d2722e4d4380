"""The optimizers behind `golden/v2-additions`, which the fourth release wrote.

In most of them, a rule has made another number of updates than `i` says. Change them only by
the changelog's upgrade steps. The stored pickles name this module and its functions.
"""

import sys
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from golden_additions import Shaped
from golden_cases import HALF, LABELS, Case, restarted

import minopt
from minopt import kit

sys.modules["golden_fourth"] = sys.modules[__name__]  # Its name in the stored pickles.


@kit.optimizer
def slotless_rule(size: kit.Rate):
    """It reads its count and names no slots, so its state looks like a bare rule's."""

    def update(i, g, slots):
        x, total = slots
        return x - size * (total + g) / (i + 1), total + g

    return lambda x: (x, jnp.zeros_like(x)), update, kit.first_slot


CUSTOM = {"slotless_rule": slotless_rule}


class Late(NamedTuple):
    """A case whose `i` begins at `first`, and whose gradient at the call `bad` is NaN."""

    opt: minopt.Optimizer
    first: int = 0
    bad: int | None = None
    dtypes: tuple = ("float32",) * 4

    def params(self):
        return Case(self.opt, self.dtypes).params()

    def train(self, state, start, end, update=None):
        def late_update(i, grads, state):
            if i == self.bad:
                grads = grads | {"w": grads["w"] * np.nan}
            return (update or self.opt.update_fn)(i + self.first, grads, state)

        return Case(self.opt, self.dtypes).train(state, start, end, late_update)


def schedules():
    return {}


def counting_cases():
    m, rate = minopt, minopt.exponential_decay(0.1, 50, 0.5)
    adam = m.adam(rate)
    resetting = m.lookahead(m.clipped(adam, value=0.9), 2, reset_state=True)
    groups = {"matrix": restarted(adam), "other": m.adamax(rate), "keep": m.frozen()}
    return {
        "adam": Late(adam, 100),
        "momentum": Late(m.momentum(rate, 0.9)),
        "restarted": Late(restarted(m.average_params(adam, 0.8)), 100, dtypes=HALF),
        "restarted_group": Late(m.partition(groups, LABELS), 100),
        "restarted_lookahead": Late(restarted(m.lookahead(adam, 2)), 100),
        "restarted_slotless": Late(restarted(slotless_rule(rate)), 100),
        "resetting": Late(resetting, 100),
        "guarded_resetting": Late(m.guarded(resetting)),
        "resetting_guarded": Late(m.lookahead(m.guarded(adam), 2, reset_state=True)),
        "skipped": Late(m.guarded(adam), bad=1),
        "mid_window": Late(restarted(m.accumulate(adam, 2))),
    }


def cases():
    m, stacked = minopt, {"embedding": (4, 3), "stack": (2, 3, 3), "bias": (3,)}
    decays = m.by_path({"(?:bias|scale)": False}, default=True)
    return counting_cases() | {
        "muon_by_default": Shaped(m.muon(0.1, axes="*"), stacked),
        "soap_by_default": Shaped(m.soap(0.1, max_precond_dim=2, axes="*"), stacked),
        "alternatives": Shaped(m.adamw(0.1, weight_decay=0.3, mask=decays), stacked),
        "narrow_trace": Case(m.trace(m.lion(0.1, mu_dtype="bfloat16"), 0.5, False, "bfloat16")),
    }


def like_params():
    return {}
