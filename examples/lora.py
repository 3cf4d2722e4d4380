"""LoRA (Hu et al., 2021) on distilgpt2: saves only the adapters, resumes, and generates text."""

import argparse

import char_model
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from common import output
from tqdm import trange

import minopt

RANK, BATCH, ADAPTED = 8, 4, ("attn.c_attn", "mlp.c_fc")


def with_adapters(base):
    """The parameters: the base, and for some layers a product `down @ up` that starts at 0."""
    rng = np.random.default_rng(0)

    def adapter(layer):
        rows, columns = layer["weight"].shape
        down = rng.normal(0, rows**-0.5, (rows, RANK)).astype("float32")
        return {"down": jnp.asarray(down), "up": jnp.zeros((RANK, columns))}

    adapters = [{name: adapter(block[name]) for name in ADAPTED} for block in base["blocks"]]
    return {"base": base, "adapters": adapters}


def model(base, adapters):
    blocks = [
        block | {name: block[name] | adapter for name, adapter in added.items()}
        for block, added in zip(base["blocks"], adapters, strict=True)
    ]
    return base | {"blocks": blocks}


def loss(adapters, base, tokens):
    return gpt2.loss(model(base, adapters), tokens)


def train(params, training, steps, checkpoint):
    """Stops halfway, resumes from the file, and saves again at the end."""
    rule = minopt.adamw(minopt.warmup(minopt.cosine_decay(3e-3, steps), steps // 10))
    groups = minopt.partition(
        {"train": rule, "keep": minopt.frozen()}, {"adapters": "train", "base": "keep"}
    )
    opt = minopt.guarded(minopt.clipped(groups, global_norm=1.0))

    def step(i, state, tokens):
        params = opt.params_fn(state)
        grads = jax.grad(loss)(params["adapters"], params["base"], tokens)
        return opt.update_fn(i, {"adapters": grads, "base": None}, state)

    step = jax.jit(step, donate_argnums=1)

    def run(state, start, end):
        for i in trange(start, end):
            state = step(i, state, char_model.windows(training, BATCH, seed=i))
            jax.block_until_ready(state)  # Else the progress bar runs ahead of the work.
        minopt.save(checkpoint, state, end, frozen=False)

    run(opt.init_fn(params), 0, steps // 2)
    # A new process would start here. The base comes from `like`, and must be the same one.
    run(*minopt.load(checkpoint, like=opt.init_fn(params)), steps)


def generate(params, prompt, count):
    """The prompt, and then `count` times the likeliest token that has not come yet."""
    tokens, logits = np.pad(prompt, (0, count)), jax.jit(gpt2.logits)
    for n in range(len(prompt), len(tokens)):
        scores = np.array(logits(model(**params), tokens[None])[0, n - 1])
        scores[tokens[:n]] = -np.inf
        tokens[n] = scores.argmax()
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be 2 or more")

    base, encode, decode = gpt2.download()
    training, held_out = (encode(part.tobytes().decode()) for part in char_model.load_text())
    start, file = with_adapters(base), output("lora.npz")
    train(start, training, steps, file)
    whole = sum(x.nbytes for x in jax.tree.leaves(base))
    print(f"{file} has {file.stat().st_size / 1e6:.1f} MB. The base has {whole / 1e6:.0f} MB.")

    # Serving needs the file and the base, and no optimizer.
    for name, params in {"Before": start, "After": minopt.load_params(file, like=start)}.items():
        value = jax.jit(loss)(params["adapters"], base, char_model.windows(held_out, 16, seed=0))
        text = decode(generate(params, encode("When an exception is raised,"), 20))
        print(f"{name}: held-out loss {value:.3f}, {text!r}")


if __name__ == "__main__":
    main()
