"""Trains a character-level transformer on Python's language reference."""

import argparse

import char_model
import jax
from common import new_plot, save_plot
from tqdm import trange

import minopt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--optimizer", nargs="+", choices=char_model.STEP_SIZES, default=["adamw", "muon", "soap"]
    )
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")

    training, held_out = char_model.load_text()
    held_out, loss = char_model.windows(held_out, 128, seed=0), jax.jit(char_model.loss)
    axes = new_plot(xlabel="step", ylabel="held-out loss, nats per character")
    for name in args.optimizer:
        opt = char_model.make_optimizer(name, char_model.STEP_SIZES[name], args.steps)
        step = minopt.make_step(opt, char_model.loss)
        state, curve = opt.init_fn(char_model.init(seed=0)), {}
        for i in trange(args.steps, desc=name):
            _, state = step(i, state, char_model.windows(training, 16, seed=i))
            if (i + 1) % 20 == 0 or i + 1 == args.steps:
                curve[i + 1] = float(loss(minopt.eval_params(state), held_out))
        print(f"{name}: held-out loss {curve[args.steps]:.3f}")
        axes.plot(list(curve), list(curve.values()), label=name)
    save_plot(axes, "char_transformer.png")


if __name__ == "__main__":
    main()
