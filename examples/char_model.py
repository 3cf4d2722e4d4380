"""A small character-level transformer, and Python's language reference to train it on."""

import functools
import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import minopt

CONTEXT, WIDTH, HEADS, VOCABULARY = 64, 64, 4, 128


def load_text():
    """`(training, held_out)` character codes. Topics repeat paragraphs, so each is kept once."""
    paragraphs = (re.sub(r"\s+", " ", p).strip() for t in topics.values() for p in t.split("\n\n"))
    distinct = list(dict.fromkeys(paragraphs))
    parts = [p for n, p in enumerate(distinct) if n % 10], distinct[::10]
    return [np.frombuffer("\n".join(part).encode("ascii", "replace"), np.uint8) for part in parts]


def windows(text, count, seed):
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=(count, 1))
    return text[starts + np.arange(CONTEXT + 1)].astype(np.int32)


def init(seed, layers=2, width=WIDTH):
    rng = np.random.default_rng(seed)

    def normal(rows, columns, scale=1.0):
        return jnp.asarray(rng.normal(0, scale / np.sqrt(rows), (rows, columns)), jnp.float32)

    def block():
        attention = {"qkv": normal(width, 3 * width), "out": normal(width, width, 0.5)}
        feed_forward = {"up": normal(width, 4 * width), "down": normal(4 * width, width, 0.5)}
        return attention | feed_forward | {"gains": [jnp.ones(width), jnp.ones(width)]}

    ends = {
        "tokens": normal(VOCABULARY, width),
        "positions": normal(CONTEXT, width),
        "head": normal(width, VOCABULARY, 0.1),
    }
    return {"ends": ends, "blocks": [block() for _ in range(layers)]}


def stacked(params):
    """The same model with its blocks' arrays stacked along a first axis, for `scan`."""
    return params | {"blocks": jax.tree.map(lambda *xs: jnp.stack(xs), *params["blocks"])}


def apply_block(h, block):
    qkv = (jax.nn.standardize(h) * block["gains"][0]) @ block["qkv"].reshape(h.shape[-1], -1)
    q, k, v = qkv.reshape(len(h), CONTEXT, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = jnp.where(np.tri(CONTEXT, dtype=bool), q @ k.mT / np.sqrt(q.shape[-1]), -1e9)
    h += (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(h.shape) @ block["out"]
    return (
        h + jax.nn.relu((jax.nn.standardize(h) * block["gains"][1]) @ block["up"]) @ block["down"]
    )


def loss(params, codes):
    """Nats per character of predicting each window's next characters."""
    ends, blocks = params["ends"], params["blocks"]
    h = ends["tokens"][codes[:, :-1]] + ends["positions"]
    if isinstance(blocks, list):
        h = functools.reduce(apply_block, blocks, h)
    else:
        h, _ = jax.lax.scan(lambda h, block: (apply_block(h, block), None), h, blocks)
    log_probabilities = jax.nn.log_softmax(jax.nn.standardize(h) @ ends["head"])
    return -jnp.take_along_axis(log_probabilities, codes[:, 1:, None], axis=-1).mean()


# The best step size of each rule in benchmarks/rules.py. tuned.py has the rules on matrices.
STEP_SIZES = {
    "adamw": 3e-3,
    "lion": 1e-3,
    "adafactor": 3e-2,
    "schedule_free_adamw": 9e-3,
    "radam": 1e-2,
    "lamb": 1e-2,
    "ademamix": 3e-3,
    "prodigy": 1 / 3,
}

# Embeddings and the head are matrices, but not Muon's kind.
labels = minopt.by_path({"^ends/": "ends", "/gains/": "gains"}, default="matrices")


def make_optimizer(name, step_size, steps):
    """The rule with its defaults, a warmup, a decay if it needs one, and clipping."""
    warm = steps // 20
    schedule = minopt.warmup(minopt.cosine_decay(step_size, steps - warm), warm)
    if name == "schedule_free_adamw":
        opt = minopt.schedule_free_adamw(step_size, warm)
    elif name == "adafactor":  # By default it would factor none of these narrow matrices.
        opt = minopt.adafactor(schedule, min_dim_size_to_factor=WIDTH)
    elif name == "muon":
        gains = minopt.adamw(schedule, weight_decay=0.0, nesterov=True)  # What `muon` gives them.
        groups = {"matrices": minopt.muon(schedule), "gains": gains, "ends": minopt.adamw(schedule)}
        opt = minopt.partition(groups, labels)
    else:
        opt = getattr(minopt, name)(schedule)
    return minopt.clipped(opt, global_norm=1.0)
