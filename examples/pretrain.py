"""Pre-trains a character transformer with stacked layers, and checks it against a list of them.

Muon with a momentum warm-up trains the matrices, and AdamW the rest, under warmup-stable-decay,
clipping and accumulation. `--compare muon record` compares rules instead: those on matrices with
the settings of tuned.json, and the others with their defaults and a tuned step size.
"""

import argparse

import char_model
import jax
import tuned
from common import new_plot, output, save_plot
from matplotlib.figure import Figure
from tqdm import trange

import minopt

LAYERS, MICRO_BATCHES = 4, 2
SEED = 1  # That of the comparison. The rules were tuned on another.


def warmup_stable_decay(peak, updates):
    decay = max(updates // 4, 1)
    phases = [minopt.warmup(peak, updates // 20), minopt.polynomial_decay(peak, decay, 0.0)]
    return minopt.join_schedules(phases, [updates - decay])


def make_optimizer(updates, matrix):
    """`matrix` has a letter for each axis of a block's weight matrices."""
    rule = minopt.muon(
        warmup_stable_decay(0.02, updates),
        beta=minopt.polynomial_decay(0.85, max(updates // 4, 1), 0.95),
        adam_learning_rate=warmup_stable_decay(0.01, updates),
        # Embeddings and the head belong with AdamW, as the gains do.
        axes=minopt.by_path({"^ends/": None, "/gains/": None}, default=matrix),
    )
    return minopt.accumulate(minopt.monitored(minopt.clipped(rule, global_norm=1.0)), MICRO_BATCHES)


def train(params, matrix, updates):
    """The held-out loss at the end, and a log of each update."""
    training, held_out = char_model.load_text()
    opt = make_optimizer(updates, matrix)
    step, state, log = minopt.make_step(opt, char_model.loss), opt.init_fn(params), []
    for i in trange(updates * MICRO_BATCHES, desc=f'matrices "{matrix}"'):
        values = minopt.hyperparams(opt, i, state)
        loss, state = step(i, state, char_model.windows(training, 8, seed=i))
        if minopt.has_updated(state):
            log.append(jax.device_get({"loss": loss} | values | minopt.counters(state)))
    windows = char_model.windows(held_out, 128, seed=0)
    return float(jax.jit(char_model.loss)(opt.params_fn(state), windows)), log


def compare(names, steps):
    """Trains a smaller model with each of these rules, and plots their held-out losses."""
    training, held_out = char_model.load_text()
    held_out, loss = char_model.windows(held_out, 256, seed=0), jax.jit(char_model.loss)
    axes = new_plot(xlabel="step", ylabel="held-out loss, nats per character")
    for name in names:
        if name in tuned.RULES:
            opt = tuned.make_optimizer(name, tuned.settings(name), steps)
            params = tuned.init(SEED)
        else:
            opt = char_model.make_optimizer(name, char_model.STEP_SIZES[name], steps)
            params = char_model.init(SEED)
        step = minopt.make_step(opt, char_model.loss)
        state, curve = opt.init_fn(params), {}
        for i in trange(steps, desc=name):
            _, state = step(i, state, char_model.windows(training, 16, (SEED, i)))
            if (i + 1) % 20 == 0 or i + 1 == steps:
                curve[i + 1] = float(loss(minopt.eval_params(state), held_out))
        print(f"{name}: held-out loss {curve[steps]:.3f}")
        axes.plot(list(curve), list(curve.values()), label=name)
    save_plot(axes, "rules.png")


def check_stacking(updates):
    """Trains the model with its layers stacked and in a list, and plots what both runs log."""
    params = char_model.init(seed=0, layers=LAYERS)
    runs = {
        "stacked": train(char_model.stacked(params), "bio", updates),
        "unstacked": train(params, "io", updates),
    }
    for name, (loss, _) in runs.items():
        print(f"Held-out loss, {name}: {loss:.3f}")

    figure = Figure((10, 5.5), layout="constrained")
    logged = ("loss", "step_size", "beta", "grad_norm", "update_norm", "param_norm")
    for axes, key in zip(figure.subplots(2, 3).flat, logged, strict=True):
        axes.set(title=key, xlabel="update")
        for (name, (_, log)), style in zip(runs.items(), ("-", ":"), strict=True):
            axes.plot([entry[key] for entry in log], style, label=name)
    figure.axes[0].legend()
    figure.savefig(output("pretrain.png"), dpi=120)
    print(f"Saved {output('pretrain.png')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", nargs="+", choices=[*tuned.RULES, *char_model.STEP_SIZES])
    parser.add_argument("--updates", type=int, help="400 by default, or 300 with --compare")
    args = parser.parse_args()
    if args.updates is not None and args.updates < 1:
        parser.error("--updates must be 1 or more")
    if args.compare:
        compare(args.compare, args.updates or tuned.STEPS)
    else:
        check_stacking(args.updates or 400)


if __name__ == "__main__":
    main()
