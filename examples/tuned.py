"""The rules on matrices, set up for the character model, and the settings that were tuned for them.

benchmarks/tune_rules.py writes tuned.json. Any setting may be traced, and so may `steps`.
"""

import json
from pathlib import Path

import char_model
import jax.numpy as jnp
from frontier import finished, hyperball, outer_nesterov, soap_muon
from recipes import POLAR_EXPRESS, cautiously_decayed, normuon

import minopt

STEPS = 300  # About one pass over the text.
EVERY = 20  # The steps from one refresh of `soap_muon`'s bases to the next.
FILE = Path(__file__).with_suffix(".json")
SETTINGS = json.loads(FILE.read_text())
RULES = (
    *("muon", "normuon", "soap", "polar_express", "cautious_decay"),
    *("soap_muon", "record", "hyperball", "outer_nesterov"),
)
# Embeddings, the head and the gains go to AdamW. Queries, keys and values are three matrices.
AXES = minopt.by_path({"^ends/": None, "/gains/": None, "qkv": "ibo"}, default="io")


def settings(name):
    """A rule's tuned settings. A variant of Muon that was not tuned takes Muon's."""
    return SETTINGS.get(name, SETTINGS["muon"])


def init(seed):
    """The model's weights, with an axis that keeps queries, keys and values apart."""
    params = char_model.init(seed)
    for block in params["blocks"]:
        block["qkv"] = block["qkv"].reshape(len(block["qkv"]), 3, -1)
    return params


def schedule(peak, s, steps):
    """A warmup, a plateau, and a line down to a share of the peak. Only that line reads `steps`."""

    def step_size(i):
        cooling = s["final"] + (1 - s["final"]) * (steps - i) / (s["cooldown"] * steps)
        return peak * jnp.minimum(jnp.minimum((i + 1) / s["warmup"], 1), cooling)

    return step_size


def momentum(s):
    """`b1`, which begins at `first_b1` and takes 100 steps to get there."""
    return lambda i: s["b1"] + (s["first_b1"] - s["b1"]) * jnp.maximum(1 - i / 100, 0)


def make_rule(name, s, steps):
    size, adam_size = (schedule(s[key], s, steps) for key in ("step_size", "adam_step_size"))
    b1, decay = momentum(s), s.get("weight_decay", 0.0)
    adam = minopt.adamw(adam_size, b2=s["adam_b2"], weight_decay=0.0, nesterov=True)

    def muon(size, **options):
        options |= {"adam_learning_rate": adam_size, "adam_b2": s["adam_b2"], "axes": AXES}
        return minopt.muon(size, beta=b1, **options)

    def on_matrices(rule):
        return minopt.partition({"matrices": rule, "ends": adam, "gains": adam}, char_model.labels)

    def with_decay(rule):
        lifted = minopt.per_matrix(rule, AXES)
        return on_matrices(minopt.decayed(lifted, minopt.product(size, decay), coupled=False))

    match name:
        case "muon":
            return muon(size, weight_decay=decay)
        case "polar_express":
            return muon(size, weight_decay=decay, ns_coeffs=POLAR_EXPRESS)
        case "cautious_decay":
            return on_matrices(cautiously_decayed(muon(size), minopt.product(size, decay)))
        case "normuon":
            return with_decay(normuon(size, b1, s["b2"]))
        case "soap":
            return on_matrices(minopt.soap(size, b1, s["b2"], weight_decay=decay, axes=AXES))
        case "soap_muon":
            return with_decay(soap_muon(size, b1, s["b2"], EVERY))
        case "record":
            direction = minopt.per_matrix(soap_muon(1.0, b1, s["b2"], EVERY), AXES, otherwise=adam)
            return finished(direction, size, AXES, s["floor"], decay)
        case "hyperball":
            return hyperball(muon(1.0), size, AXES)
        case "outer_nesterov":
            return outer_nesterov(muon(size, weight_decay=decay), s["size"], s["mass"], every=10)
    raise ValueError(f"unknown rule {name!r}")


def make_optimizer(name, s, steps):
    """The rule with the settings `s`, clipping, and an average of the weights for `eval_params`."""
    rule = minopt.clipped(make_rule(name, s, steps), global_norm=1.0)
    return minopt.average_params(rule, s["average"])
