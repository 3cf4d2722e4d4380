"""Fine-tunes distilgpt2 on Python's language reference, in bfloat16.

It trains the last block, then unfreezes two more and keeps the moments. Later it stops, and
resumes from a checkpoint.
"""

import argparse

import char_model
import gpt2
import jax
from common import new_plot, output, save_plot
from tqdm import trange

import minopt

BATCH, STEP_SIZE, DEPTH_DECAY = 4, 3e-4, 0.7


def by_depth(params, of_block, otherwise):
    """A tree prefix with `of_block(n)` for the nth block from the end."""
    blocks = [of_block(n) for n in reversed(range(len(params["blocks"])))]
    return dict.fromkeys(params, otherwise) | {"blocks": blocks}


def labels(params, trained):
    return by_depth(
        params, lambda n: "frozen" if n >= trained else "more" if n else "last", "frozen"
    )


def depth_factors(params):
    return by_depth(params, lambda n: DEPTH_DECAY**n, 0.0)


def make_schedule(steps):
    return minopt.warmup(minopt.cosine_decay(STEP_SIZE, steps), steps // 10)


def make_optimizer(params, trained, steps, store=lambda rule: rule):
    """AdamW on the last `trained` blocks, with smaller steps for the earlier ones."""
    step_size = minopt.product(make_schedule(steps), minopt.per_leaf(depth_factors(params)))
    rule = store(minopt.adamw(step_size))
    # The blocks that join later have no moments yet, so they need a group of their own.
    groups = {"last": rule, "more": rule, "frozen": minopt.frozen()}
    return minopt.partition(groups, labels(params, trained))


def fine_tune(params, training, held_out, steps, store, checkpoint):
    """The held-out loss by step."""
    first, second = (make_optimizer(params, trained, steps, store) for trained in (1, 3))
    evaluate = jax.jit(gpt2.loss)
    unfreeze_at, stop_at = steps // 2, steps * 3 // 4
    curve = {0: float(evaluate(params, held_out))}

    def train(opt, state, start, end, title):
        step = minopt.make_step(opt, gpt2.loss)
        for i in trange(start, end, desc=title):
            _, state = step(i, state, char_model.windows(training, BATCH, seed=i))
            if (i + 1) % 10 == 0 or i + 1 == end or 0 <= i - unfreeze_at < 3:
                curve[i + 1] = float(evaluate(opt.params_fn(state), held_out))
        return state

    state = train(first, first.init_fn(params), 0, unfreeze_at, "last block")
    state = minopt.carry_over(state, second.init_fn(first.params_fn(state)))
    minopt.save(checkpoint, train(second, state, unfreeze_at, stop_at, "three blocks"), stop_at)

    # A new process would start here: the file and the shapes are all that it needs.
    state, start = minopt.load(checkpoint, like=jax.eval_shape(second.init_fn, params))
    train(second, state, start, steps, "resumed")
    return curve


def load():
    """The pretrained parameters, the training tokens, and held-out windows."""
    params, encode, _ = gpt2.download()
    training, held_out = (encode(part.tobytes().decode()) for part in char_model.load_text())
    return params, training, char_model.windows(held_out, 16, seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument(
        "--moments", type=int, choices=(32, 16, 8), default=32, help="bits for each"
    )
    parser.add_argument("--weights", type=int, choices=(32, 16), default=32, help="bits for each")
    args = parser.parse_args()
    if args.steps < 4:
        parser.error("--steps must be 4 or more")

    def store(rule):
        return minopt.compact(rule, moments=args.moments, weights=args.weights)

    curve = fine_tune(*load(), args.steps, store, output("distilgpt2.npz"))
    print(f"Held-out loss: {curve[0]:.3f} before, {curve[args.steps]:.3f} after")
    axes = new_plot(xlabel="step", ylabel="held-out loss, nats per token")
    axes.plot(list(curve), list(curve.values()), marker=".")
    axes.axvline(args.steps // 2, color="tab:orange", label="two more blocks unfrozen")
    axes.axvline(args.steps * 3 // 4, color="gray", linestyle=":", label="resumed")
    save_plot(axes, "fine_tune_gpt2.png")


if __name__ == "__main__":
    main()
