"""Step time, first-call time and temporary memory beside the peers.

Give the names of groups to run only those: adam, schedules, large, compact, wrappers,
bridges, svi, lbfgs, recipes, recipe_memory.
"""

import functools
import importlib.util
import sys
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from harness import Contender, race, report
from jax.example_libraries import optimizers
from lbfgs import lbfgs
from peers import clipped_recipes, contender, in_place_add, optax_triple, torch_adam

import minopt

HAS_TORCH = importlib.util.find_spec("torch") is not None


def adams(params: Any, loss: Any = None, jit: bool = True) -> dict[str, Any]:
    triples = {
        "minopt": minopt.adam(1e-3),
        "JAX's module": optimizers.adam(1e-3),
        "optax": optax_triple(optax.adam(1e-3)),
        "optax.flatten": optax_triple(optax.flatten(optax.adam(1e-3))),
    }
    if not jit:  # With a Python int as its step, JAX's module compiles a power at every step.
        init, update, get_params = optimizers.adam(1e-3)
        triples["JAX's module"] = init, lambda i, *rest: update(np.float32(i), *rest), get_params
    makers = {k: functools.partial(contender, t, params, loss, jit) for k, t in triples.items()}
    if HAS_TORCH and loss is None:
        makers["torch, fused"] = functools.partial(torch_adam, params)
    return makers


def adam() -> None:
    report("Update without jit, 6-leaf MLP", race(adams(models.mlp(), jit=False)))
    report("Update, 1,000 leaves", race(adams(models.many_leaves()), first_calls=1))
    report("Whole step, 200 tiny leaves", race(adams(*models.separable())))
    report("Whole step, 50 residual layers", race(adams(*models.residual())))
    for name, params in models.mid_sized().items():
        report(f"Update, {name}", race(adams(params)))


def schedules() -> None:
    schedule = minopt.cosine_decay(1e-3, 10**6)
    step_sizes = {
        "minopt, constant": 1e-3,
        "`cosine_decay`": schedule,
        "`warmup` around it": minopt.warmup(schedule, 100),
        "`adjustable`": minopt.adjustable("rate", 1e-3),
    }
    makers = {
        name: functools.partial(contender, minopt.adam(step_size), models.mlp(), jit=False)
        for name, step_size in step_sizes.items()
    }
    report("Update without jit, 6-leaf MLP", race(makers, first_calls=1))


def large() -> None:
    for work, make in (("transformer", models.transformer), ("two 4096×4096", models.two_large)):
        params = make()
        results = race(adams(params) | {"add": functools.partial(in_place_add, params)})
        limit = harness.Result(results.pop("add").step * 7 / 6, 0, None)
        report(f"Update, {work}", results | {"7 passes at an add's bandwidth": limit})


def compact() -> None:
    """The ratios are over the 6-byte state's time."""
    for work, make in (("transformer", models.transformer), ("two 4096×4096", models.two_large)):
        params = make()
        half = optax.tree_utils.tree_cast(params, jnp.bfloat16)
        makers = {
            f"`moments={m}, weights={w}`": functools.partial(
                contender, minopt.compact(minopt.adamw(1e-3), moments=m, weights=w), half
            )
            for m, w in ((16, 16), (16, 32), (8, 16))
        }
        makers["optax, float32"] = functools.partial(
            contender, optax_triple(optax.adam(1e-3)), params
        )
        if HAS_TORCH:
            makers["torch, fused, float32"] = functools.partial(torch_adam, params)
        if HAS_TORCH and importlib.util.find_spec("bitsandbytes"):
            makers["bitsandbytes, 8 bits"] = functools.partial(torch_adam, params, eight_bits=True)
        report(f"AdamW, {work}", race(makers, first_calls=1))


def wrappers() -> None:
    ours, theirs = minopt.adam(1e-3), optax.adam(1e-3)
    pairs = {
        "Accumulate 8": (minopt.accumulate(ours, 8), optax_triple(optax.MultiSteps(theirs, 8)), 8),
        "Lookahead": (
            minopt.lookahead(ours),
            optax_triple(optax.lookahead(theirs, 6, 0.5), True),
            6,
        ),
        "Clip by global norm": (
            minopt.clipped(ours, global_norm=1.0),
            optax_triple(optax.chain(optax.clip_by_global_norm(1.0), theirs)),
            1,
        ),
        "Skip if not finite": (
            minopt.guarded(ours),
            optax_triple(optax.apply_if_finite(theirs, 10)),
            1,
        ),
    }
    trees = {
        "transformer": models.transformer(),
        "1,000 leaves": models.many_leaves(),
        **models.mid_sized(),
    }
    for work, (mine, other, period) in pairs.items():
        for name, params in trees.items():
            makers = {
                "minopt": functools.partial(contender, mine, params),
                "optax": functools.partial(contender, other, params),
            }
            report(f"{work}, {name}", race(makers, period, 1 if len(params) > 100 else 3))


def train_state_step(tx: Any, params: Any, loss: Any = None) -> Contender:
    """A whole step of linen's `TrainState` on `loss`, or else an update with given gradients."""

    def step(i: int, state: Any, *grads: Any) -> Any:
        return state.apply_gradients(grads=jax.grad(loss)(state.params) if loss else grads[0])

    state = TrainState.create(apply_fn=None, params=params, tx=tx).replace(step=jnp.int32(0))
    return Contender(
        jax.jit(step, donate_argnums=1), jax.tree.map(jnp.copy, state), () if loss else (params,)
    )


def nnx_step(tx: Any, params: Any) -> Contender:
    """An update of `nnx.Optimizer`. It is split only once, so that Flax's own time hides less."""
    model = nnx.Dict({name: nnx.Param(x) for name, x in params.items()})
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))
    leaves, structure = jax.tree.flatten(state)

    def step(i: int, leaves: Any, grads: Any) -> Any:
        model, optimizer = nnx.merge(graph, structure.unflatten(leaves))
        optimizer.update(model, nnx.Dict({name: nnx.Param(g) for name, g in grads.items()}))
        return jax.tree.leaves(nnx.state((model, optimizer)))

    return Contender(jax.jit(step, donate_argnums=1), jax.tree.map(jnp.copy, leaves), (params,))


def bridges() -> None:
    """`to_optax` under Flax, and `from_optax`, each beside optax's own Adam."""
    ours, theirs = minopt.adam(1e-3), optax.adam(1e-3)
    transformations = {
        "`to_optax`": minopt.interop.to_optax(ours),
        "`like_params=False`": minopt.interop.to_optax(ours, like_params=False),
        "optax": theirs,
    }
    trees = {"200 tiny leaves": models.separable()[0], "transformer": models.transformer()}
    for work, leaves in trees.items():
        params = {f"leaf{n}": x for n, x in enumerate(leaves)}
        for holder, make in {"`TrainState`": train_state_step, "NNX": nnx_step}.items():
            makers = {k: functools.partial(make, tx, params) for k, tx in transformations.items()}
            report(f"{holder}, {work}", race(makers, first_calls=1))
        triples = {"minopt": minopt.interop.from_optax(theirs), "optax": optax_triple(theirs)}
        makers = {name: functools.partial(contender, x, params) for name, x in triples.items()}
        report(f"`from_optax`, {work}", race(makers, first_calls=1))
        for name, tx in transformations.items():
            size = sum(x.nbytes for x in jax.tree.leaves(tx.init(params)))
            print(f"<!-- {name} keeps {size:,} bytes for the {work}. -->")


def recipe_makers(ours: Any, theirs: Any, leaves: Any, loss: Any = None) -> dict[str, Any]:
    params = {f"leaf{n}": x for n, x in enumerate(leaves)}
    return {
        "`to_optax`": lambda: train_state_step(minopt.interop.to_optax(ours), params, loss),
        "the triple alone": lambda: contender(ours, params, loss),
        "optax": lambda: train_state_step(theirs, params, loss),
    }


def recipes() -> None:
    """Wrappers through `to_optax` in a `TrainState`, beside optax's same recipe."""
    leaves = models.transformer()
    for name, pair in clipped_recipes().items():
        period = 8 if "accumulate" in name else 1
        results = race(recipe_makers(*pair, leaves), period, first_calls=2, rounds=7)
        report(f"{name} in a `TrainState`, transformer", results)
        if "guarded" in name:  # Its speed depends on whether it may overwrite the gradient.
            makers = recipe_makers(*pair, leaves, models.cheap_loss)
            report(f"{name}, a whole step", race(makers, first_calls=2, rounds=7))


def recipe_memory() -> None:
    """The same recipes in a whole step, where the gradient's memory can be used again."""
    leaves, loss = models.square_layers()
    weights = sum(x.size for x in leaves)
    for n, (name, pair) in enumerate(clipped_recipes().items()):
        makers = recipe_makers(*pair, leaves, loss)
        if n == 0:
            harness.header("Temporary bytes for each weight", *makers)
        sizes = [harness.temporary_bytes(make()) / weights for make in makers.values()]
        harness.row([name, *(f"{size:.2f}" for size in sizes)])


def svi() -> None:
    import numpyro
    from numpyro import distributions, infer

    def model(data: np.ndarray) -> None:
        for n, observed in enumerate(data):
            mean = numpyro.sample(f"mean{n}", distributions.Normal())
            numpyro.sample(f"data{n}", distributions.Normal(mean), obs=observed)

    def make(optim: Any) -> Contender:
        data = np.ones((100, 8), "float32")
        run = infer.SVI(model, infer.autoguide.AutoNormal(model), optim, infer.Trace_ELBO())
        step = jax.jit(lambda i, state: run.update(state, data)[0], donate_argnums=1)
        return Contender(step, jax.tree.map(jnp.copy, run.init(jax.random.key(0), data)))

    makers = {
        "minopt": lambda: make(minopt.interop.to_numpyro(minopt.adam(1e-2))),
        "numpyro.optim.Adam": lambda: make(numpyro.optim.Adam(1e-2)),
    }
    report("SVI step, 100 latent sites", race(makers, first_calls=2))


if __name__ == "__main__":
    races = adam, schedules, large, compact, wrappers, bridges, svi, lbfgs, recipes
    groups = {function.__name__: function for function in (*races, recipe_memory)}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"unknown groups {sorted(unknown)}; choose from {list(groups)}")
    harness.print_machine("optax", "numpyro", *["torch"] * HAS_TORCH)
    for name in sys.argv[1:] or groups:
        if groups[name] in races:
            harness.race_header()
        groups[name]()
