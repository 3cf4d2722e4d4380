"""Muon's speed beside its peers', and what rules on matrices cost on eight devices.

Give any of `speed`, `compiling` and `mesh` to run only those. torch is timed if installed.
"""

import functools
import importlib.util
import math
import sys
import time
from typing import Any

import compilers
import harness
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import peers
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import minopt
from examples import recipes

RATE, DEVICES, LAYERS, WIDTH = 1e-3, 8, 8, 256
# A mesh's shape, and a matrix's axes on it.
PLACEMENTS = {
    "Rows over 8": ((8,), ("a",)),
    "4 × 2": ((4, 2), ("a", "b")),
    "Replicated": ((8,), ()),
}


def block(width: int) -> list[tuple[int, ...]]:
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]


def torch_muon(params: Any) -> harness.Contender:
    import torch

    weights = [torch.tensor(np.array(x)) for x in params]
    for w in weights:
        w.grad = w.clone()
    opt = torch.optim.Muon(weights, lr=RATE)
    return harness.Contender(lambda i, state: opt.step(), None)


def speed() -> None:
    narrow = minopt.muon(RATE, ns_dtype=jnp.bfloat16)
    harness.race_header()
    for work, shapes in {
        "Muon, a block of width 768": block(768),
        "Muon, a block of width 64": block(64),
        "Muon, four squares of 768": [(768, 768)] * 4,
        "Muon, four squares of 32": [(32, 32)] * 4,
    }.items():
        params, theirs = models.arrays(shapes), peers.optax_triple(optax.contrib.muon(RATE))
        makers = {
            "minopt": functools.partial(peers.contender, minopt.muon(RATE), params),
            "optax": functools.partial(peers.contender, theirs, params),
            "`ns_dtype=bfloat16`": functools.partial(peers.contender, narrow, params),
        }
        if importlib.util.find_spec("torch"):
            makers["torch, bfloat16"] = functools.partial(torch_muon, params)
        harness.report(work, harness.race(makers, first_calls=1, rounds=9))


def compiling() -> None:
    params = models.arrays(block(64) * 48)
    triples = {"minopt": minopt.muon(RATE), "optax": peers.optax_triple(optax.contrib.muon(RATE))}
    times: dict[str, list[float]] = {name: [] for name in triples}
    for name in [*triples] * 3:
        contender = peers.contender(triples[name], params)
        jax.clear_caches()
        start = time.perf_counter()
        contender.step.lower(0, contender.state, params).compile()
        times[name].append(time.perf_counter() - start)
    harness.header("Compiling Muon", *triples)
    harness.row(["48 layers, 192 leaves", *(harness.seconds(min(t)) for t in times.values())])


def counts(opt: Any, shapes: list[tuple[int, ...]], sharding: NamedSharding) -> dict[str, int]:
    """What the compiler counts for one device, with the state pinned and donated."""
    params = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes]
    state = jax.eval_shape(opt.init_fn, params)
    placed = minopt.state_shardings(state, sharding)
    update = jax.jit(
        opt.update_fn, in_shardings=(None, sharding, placed), out_shardings=placed, donate_argnums=2
    )
    compiled = update.lower(0, params, state).compile()
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(placed), strict=True)
    found = compilers.work(compiled)
    found["state"] = sum(math.prod(own.shard_shape(x.shape)) for x, own in pairs)
    found["temporaries"] = compiled.memory_analysis().temp_size_in_bytes
    return found


def mesh_row(rule: str, make: Any, placement: str, stacked: bool) -> None:
    sizes, spec = PLACEMENTS[placement]
    shapes = [(LAYERS, *shape) for shape in block(WIDTH)] if stacked else block(WIDTH) * LAYERS
    opt, spec = make("bio" if stacked else "io"), (None, *spec) if stacked else spec

    def on(sizes: tuple[int, ...]) -> dict[str, int]:
        mesh = jax.make_mesh(sizes, ("a", "b")[: len(sizes)], (AxisType.Auto,) * len(sizes))
        return counts(opt, shapes, NamedSharding(mesh, PartitionSpec(*spec)))

    each, whole, size = on(sizes), on((1,) * len(sizes)), 4 * sum(map(math.prod, shapes))
    shares = [f"{each[k] / whole[k]:.3f}" if whole[k] else "" for k in ("flops", "eigh", "state")]
    multiples = [f"{each[name] / size:.2f}" for name in ("traffic", "temporaries")]
    layers = "Stacked" if stacked else "A leaf each"
    harness.row([rule, placement, layers, *shares, each["collectives"], *multiples])


def mesh() -> None:
    print("\nShares are of one device's figure, and bytes are multiples of the matrices'.")
    counted = "FLOPs", "`eigh`", "State", "Collectives", "Traffic", "Temporaries"
    harness.header("Rule", "Placement", "Layers", *counted)
    rules = {
        "`muon`": lambda axes: minopt.muon(RATE, axes=axes),
        "`per_matrix(normuon)`": lambda axes: minopt.per_matrix(recipes.normuon(RATE), axes),
        "`soap`": lambda axes: minopt.soap(RATE, axes=axes),
    }
    for rule, make in rules.items():
        for placement in PLACEMENTS:
            for stacked in (True, False):
                mesh_row(rule, make, placement, stacked)


def main(names: list[str]) -> None:
    parts = {part.__name__: part for part in (speed, compiling, mesh)}
    if unknown := set(names) - set(parts):
        sys.exit(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    harness.print_machine("optax")
    for name in names or parts:
        parts[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
