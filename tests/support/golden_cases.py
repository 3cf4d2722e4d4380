"""The optimizers, parameters and gradients behind `golden/v1/cases.zip`.

Change them only by the changelog's upgrade steps. The stored pickles name this module and its
functions. It takes nothing from `catalog`, which grows with the library.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import minopt

SAVED_AT, END = 3, 7  # The first is inside an accumulation window and between two syncs.


def restarted(opt):
    """What a release that has this wrapper stored must open, in a later one, as `opt`."""
    return minopt.restarted(opt) if "restarted" in minopt.__all__ else opt


def waves(shape, phase, dtype="float32"):
    """Irregular numbers that, unlike a generator's, no upgrade changes."""
    n = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
    return np.asarray(np.sin(n * n * 0.7 + n * phase + phase)).astype(dtype)


def tree(phase, dtypes):
    w, b, c, s = dtypes
    return {
        "w": waves((3, 3), phase, w),
        "rest": [waves((3,), phase + 0.3, b), waves((2,), phase + 0.6, c), waves((), phase, s)],
    }


@minopt.optimizer
def bare_rule(step_size, mass=0.5):
    rate = minopt.make_schedule(step_size)

    def update(i, g, state):
        push = mass * state["push"] + g
        return {"push": push, "x": state["x"] - rate(i) * push}

    return lambda x: {"push": jnp.zeros_like(x), "x": x}, update, lambda state: state["x"]


@minopt.optimizer(elementwise=True, slots=("push", "params"))
def slots_rule(step_size: minopt.kit.Rate, mass=0.5):
    def update(i, g, slots):
        push = mass * slots[0] + g
        return push, slots[1] - step_size * jnp.tanh(push)

    return lambda x: (jnp.zeros_like(x), x), update, lambda slots: slots[1]


def halving(i):
    return 0.1 * 0.5**i


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def by_rank(params):
    return jax.tree.map(lambda x: x.ndim, params)


def one_then_two(count):
    return 1 + count % 2


def skip_never(grads, gradient_step, params):
    return jnp.asarray(False), {"step": gradient_step}


CUSTOM = {
    f.__name__: f
    for f in (bare_rule, slots_rule, halving, matrices, by_rank, one_then_two, skip_never)
}

MAKERS = """
    accumulate adafactor adagrad adam adamax adamw all_reduce average_params clipped constant
    cosine_decay ema exponential_decay frozen inverse_time_decay join_schedules lion lookahead
    momentum muon nesterov partition piecewise_constant polynomial_decay rmsprop
    rmsprop_momentum schedule_free_adamw sgd sm3 soap trace unfused warmup
""".split()  # noqa: SIM905


def schedules():
    return {
        "constant": minopt.constant(0.1),
        "exponential_decay": minopt.exponential_decay(0.1, 4, 0.5),
        "inverse_time_decay": minopt.inverse_time_decay(0.1, 2, 0.5, staircase=True),
        "polynomial_decay": minopt.polynomial_decay(0.1, 5, 0.01, 2.0),
        "piecewise_constant": minopt.piecewise_constant([1, 4], [0.3, 0.2, 0.1]),
        "cosine_decay": minopt.cosine_decay(0.1, 9, final_step_size=0.01),
        "warmup": minopt.warmup(minopt.cosine_decay(0.1, 9), 2),
        "join_schedules": minopt.join_schedules([minopt.constant(0.2), halving], [3]),
    }


class Case(NamedTuple):
    opt: minopt.Optimizer
    dtypes: tuple = ("float32",) * 4
    replicated: bool = False

    def params(self):
        return jax.tree.map(jnp.asarray, tree(0.0, self.dtypes))

    def train(self, state, start, end, update=None):
        for i in range(start, end):
            step = functools.partial(update or self.opt.update_fn, i)
            grads = tree(i + 1.0, self.dtypes)
            if self.replicated:
                grads = jax.tree.map(lambda g: np.stack([g, 2 * g]), grads)
                step = jax.vmap(step, (0, None), None, axis_name="replicas")
            state = step(grads, state)
        return state


HALF = ("bfloat16", "bfloat16", "float16", "float32")
MASK = {"w": True, "rest": [True, False, False]}
LABELS = {"w": "matrix", "rest": ["other", "keep", "other"]}


def cases():
    m, rate = minopt, schedules()
    sgd, heavy = m.sgd(0.1), m.momentum(0.1, 0.9)
    skip_large = functools.partial(m.skip_large_updates, max_squared_norm=7.5)
    return {
        "sgd": Case(m.sgd(rate["join_schedules"])),
        "momentum": Case(heavy),
        "nesterov": Case(m.nesterov(rate["piecewise_constant"], 0.9)),
        "adagrad": Case(m.adagrad(0.1)),
        "rmsprop": Case(m.rmsprop(halving)),
        "rmsprop_momentum": Case(m.rmsprop_momentum(0.1)),
        "adam": Case(m.adam(rate["warmup"])),
        "adamax": Case(m.adamax(0.1)),
        "sm3": Case(m.sm3(0.1)),
        "adamw": Case(m.adamw(0.1, weight_decay=0.3, mask=MASK, nesterov=True)),
        "adamw_narrow": Case(m.adamw(0.1, mu_dtype=jnp.bfloat16)),
        "lion": Case(m.lion(0.1, weight_decay=0.3, mask=matrices)),
        "adafactor": Case(m.adafactor(min_dim_size_to_factor=2)),
        "adafactor_momentum": Case(
            m.adafactor(0.1, momentum=0.9, weight_decay_rate=0.1, weight_decay_mask=MASK)
        ),
        "muon": Case(
            m.muon(0.1, weight_decay=0.3, adam_learning_rate=rate["cosine_decay"], axes="*")
        ),
        "schedule_free": Case(m.schedule_free_adamw(0.1, weight_decay=0.3)),
        "schedule_free_warmup": Case(m.schedule_free_adamw(0.1, warmup_steps=6)),
        "schedule_free_narrow": Case(m.schedule_free_adamw(0.1, state_dtype="bfloat16")),
        "soap": Case(m.soap(0.1, precondition_frequency=3, axes="*")),
        "lookahead": Case(m.lookahead(heavy, 2, 0.3)),
        "lookahead_reset": Case(m.lookahead(m.adam(rate["cosine_decay"]), 2, reset_state=True)),
        "accumulate": Case(m.accumulate(m.adam(halving), 2, skip=m.skip_not_finite)),
        "accumulate_skip_large": Case(m.accumulate(sgd, 2, skip=skip_large)),
        "accumulate_sum": Case(m.accumulate(sgd, one_then_two, mean=False, skip=skip_never)),
        "accumulate_narrow": Case(m.accumulate(sgd, 2, accumulator_dtype="bfloat16")),
        "trace": Case(m.trace(sgd, 0.5, nesterov=True)),
        "ema": Case(m.ema(sgd, 0.5)),
        "average_params": Case(m.average_params(sgd, 0.8)),
        "clipped": Case(m.clipped(heavy, value=0.9, leaf_norm=1.5, global_norm=2.0)),
        "all_reduce": Case(m.all_reduce(heavy, "replicas"), replicated=True),
        "partition": Case(m.partition({"matrix": heavy, "other": sgd, "keep": m.frozen()}, LABELS)),
        "partition_by_function": Case(m.partition({0: m.frozen(), 1: heavy, 2: sgd}, by_rank)),
        "frozen": Case(m.frozen()),
        "unfused": Case(m.unfused(heavy)),
        "bare_rule": Case(bare_rule(rate["exponential_decay"])),
        "wrapped_bare_rule": Case(m.lookahead(bare_rule(0.1), 2)),
        "slots_rule": Case(slots_rule(rate["polynomial_decay"], mass=0.8)),
        "half": Case(m.adam(0.1), HALF),
        "half_wrapped": Case(m.average_params(m.lookahead(heavy, 2), 0.8), HALF),
    }
