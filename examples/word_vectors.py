"""Trains word vectors on Python's language reference. A step touches only its words' rows.

It is skip-gram with negative sampling (Mikolov et al., 2013).
"""

import re
from collections import Counter

import char_model
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

import minopt

WIDTH, WINDOW, NEGATIVES, BATCH, STEPS = 32, 4, 5, 256, 4000


def load():
    """The vocabulary, and the training and held-out text as ids into it."""
    texts = [re.findall("[a-z]+", x.tobytes().decode().lower()) for x in char_model.load_text()]
    counts = Counter(texts[0]).most_common()
    # The commonest words, such as "the", say little of their neighbours.
    ids = {word: n for n, word in enumerate(w for w, count in counts[20:] if count >= 3)}
    return list(ids), *(np.array([ids[w] for w in text if w in ids]) for text in texts)


def batch(text, seed, size=BATCH):
    """The ids for each table: some words, and for each a neighbour and then random words."""
    rng = np.random.default_rng(seed)
    places = rng.integers(WINDOW, len(text) - WINDOW, size)
    near = places + rng.choice([-1, 1], size) * rng.integers(1, WINDOW + 1, size)
    others = rng.choice(text, (size, NEGATIVES))
    return {"words": text[places], "contexts": np.c_[text[near], others]}


def lookup(tables, ids):
    return jax.tree.map(lambda table, ids: table[ids], tables, ids)


def loss(vectors):
    scores = jnp.einsum("bw,bcw->bc", vectors["words"], vectors["contexts"])
    return -jax.nn.log_sigmoid(scores * np.array([[1] + [-1] * NEGATIVES])).sum(1).mean()


def main():
    words, training, held_out = load()
    opt = minopt.clipped(minopt.adam(minopt.cosine_decay(0.01, STEPS)), global_norm=1.0)

    def step(i, state, ids):
        # The gradient is of the rows that were looked up. The tables' own would be dense.
        values = jax.grad(loss)(lookup(opt.params_fn(state), ids))
        return opt.update_fn(i, jax.tree.map(minopt.rows, ids, values), state)

    step, shape = jax.jit(step, donate_argnums=1), (len(words), WIDTH)
    start = 0.1 * jax.random.normal(jax.random.key(0), shape)
    state = opt.init_fn({"words": start, "contexts": jnp.zeros(shape)})
    test = batch(held_out, 0, 4096)
    before = loss(lookup(opt.params_fn(state), test))
    for i in trange(STEPS):
        state = step(i, state, batch(training, i))
    tables = opt.params_fn(state)
    print(f"{len(words)} words. Held-out loss: {before:.3f} to {loss(lookup(tables, test)):.3f}")

    units = tables["words"] / jnp.linalg.norm(tables["words"], axis=1, keepdims=True)
    for word in ("integer", "exception", "breakpoint", "true"):
        nearest = np.argsort(-(units @ units[words.index(word)]))[1:6]
        print(f"Near {word}: {', '.join(words[n] for n in nearest)}")


if __name__ == "__main__":
    main()
