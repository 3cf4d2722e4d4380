"""The final held-out loss with compact states, on bfloat16 weights, over three seeds.

Give `characters` or `gpt2` to run only that.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import harness
import jax
import jax.numpy as jnp
import optax
from peers import optax_triple

import minopt
from examples import char_model, gpt2
from examples import fine_tune_gpt2 as example

SEEDS = (0, 1, 2)
STORES = {"float32 state": lambda rule: rule} | {
    f"`moments={m}, weights={w}`": functools.partial(minopt.compact, moments=m, weights=w)
    for m, w in ((16, 32), (16, 16), (8, 16))
}
PLAIN = "optax in bfloat16"


def train(step: Any, state: Any, text: Any, batch: int, seed: int, steps: range) -> Any:
    for i in steps:
        _, state = step(i, state, char_model.windows(text, batch, (seed, i)))
    return state


def report(title: str, make_run: Callable[[str], Callable[[int], float]]) -> None:
    harness.header(title, "Lowest final loss", "Highest", "Mean", "Mean over float32's")
    means = []
    for name in (*STORES, PLAIN):
        losses = list(map(make_run(name), SEEDS))
        means.append(statistics.mean(losses))
        cells = [f"{loss:.3f}" for loss in (min(losses), max(losses), means[-1])]
        harness.row([name, *cells, f"{means[-1] / means[0] - 1:+.2%}"])


def characters(steps: int = 1200, width: int = 128) -> None:
    training, held_out = char_model.load_text()
    schedule = minopt.warmup(minopt.cosine_decay(2e-3, steps), steps // 20)

    @jax.jit
    def loss(params: Any, codes: Any) -> jax.Array:
        return char_model.loss(jax.tree.map(lambda x: x.astype(jnp.float32), params), codes)

    def make_run(name: str) -> Callable[[int], float]:
        plain = optax_triple(optax.adamw(schedule))
        opt = plain if name == PLAIN else STORES[name](minopt.adamw(schedule))
        step = minopt.make_step(opt, loss)

        def run(seed: int) -> float:
            params = optax.tree_utils.tree_cast(char_model.init(seed, width=width), jnp.bfloat16)
            state = train(step, opt[0](params), training, 8, seed, range(steps))
            return float(loss(opt[2](state), char_model.windows(held_out, 256, seed=0)))

        return run

    report(f"Characters, width {width}, {steps} steps", make_run)


def optax_stage(params: Any, trained: int, steps: int) -> Any:
    """The example's optimizer. optax counts its own steps, so later blocks' schedule is shifted."""
    schedule = example.make_schedule(steps)

    def block(n: int) -> Any:
        start = steps // 2 if n else 0
        return optax.adamw(lambda count: example.DEPTH_DECAY**n * schedule(count + start))

    groups = {str(n): block(n) for n in range(trained)} | {"frozen": optax.set_to_zero()}
    labels = example.by_depth(params, lambda n: str(n) if n < trained else "frozen", "frozen")
    return optax_triple(optax.partition(groups, labels))


def optax_carry_over(old: Any, like: Any) -> Any:
    kept = like[1].inner_states | {"0": old[1].inner_states["0"]}
    return like[0], like[1]._replace(inner_states=kept)


def distilgpt2(steps: int = 30) -> None:
    params, training, held_out = example.load()
    loss = jax.jit(gpt2.loss)

    def make_run(name: str) -> Callable[[int], float]:
        ours = functools.partial(example.make_optimizer, store=STORES.get(name))
        make, carry_over = (
            (optax_stage, optax_carry_over) if name == PLAIN else (ours, minopt.carry_over)
        )
        first, second = (make(params, trained, steps) for trained in (1, 3))
        early, late = (minopt.make_step(opt, gpt2.loss) for opt in (first, second))

        def run(seed: int) -> float:
            state = first[0](jax.tree.map(jnp.copy, params))
            state = train(early, state, training, example.BATCH, seed, range(steps // 2))
            state = carry_over(state, second[0](first[2](state)))
            state = train(late, state, training, example.BATCH, seed, range(steps // 2, steps))
            return float(loss(second[2](state), held_out))

        return run

    report(f"distilgpt2, {steps} steps from {loss(params, held_out):.3f}", make_run)


if __name__ == "__main__":
    groups = {"characters": characters, "gpt2": distilgpt2}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"unknown groups {sorted(unknown)}; choose from {list(groups)}")
    for name in sys.argv[1:] or groups:
        groups[name]()
