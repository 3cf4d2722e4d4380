"""How time and memory grow with the leaves and the weights, and checkpoints beside peers.

Each size is measured in a process of its own. Reading memory needs Linux and glibc.
"""

import concurrent.futures
import ctypes
import functools
import multiprocessing
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import jax
import models
import orbax.checkpoint as ocp
from peers import contender

import minopt

ADAM = minopt.adam(1e-3)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(function: Callable[[], Any]) -> tuple[float, int]:
    """Seconds, and how far the resident memory rose."""
    ctypes.CDLL(None).malloc_trim(0)  # Else freed memory is reused, and hides the rise.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident("VmRSS"), time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start, max(resident("VmHWM") - before, 0)


def show(seconds: float, memory: int) -> list[str]:
    return [harness.seconds(seconds), f"{memory / 1e6:.0f} MB"]


def training(make: Callable[[int], Any], size: int) -> list[str]:
    params = jax.block_until_ready(make(size))
    init = measure(lambda: ADAM.init_fn(params))
    run = contender(ADAM, params)
    jax.block_until_ready(run.state)
    first = measure(lambda: run.run(1))
    step = statistics.median(run.run(5) for _ in range(9)), measure(lambda: run.run(5))[1]
    trip = measure(lambda: minopt.pack_optimizer_state(minopt.unpack_optimizer_state(run.state)))
    return [cell for cost in (init, first, step, trip) for cell in show(*cost)]


def checkpoints(width: int) -> dict[str, list[str]]:
    params = models.transformer(width)
    state, orbax = ADAM.update_fn(0, params, ADAM.init_fn(params)), ocp.StandardCheckpointer()
    jax.block_until_ready(state)

    def save_pickle(path: Path) -> None:
        with path.open("wb") as file:
            pickle.dump(state, file, protocol=5)
            file.flush()
            os.fsync(file.fileno())

    def load_pickle(path: Path) -> Any:
        with path.open("rb") as file:
            return pickle.load(file)

    def save_orbax(path: Path) -> None:
        orbax.save(path, state)
        orbax.wait_until_finished()

    tools = {
        "minopt": (lambda path: minopt.save(path, state, 1), lambda path: minopt.load(path, state)),
        "pickle": (save_pickle, load_pickle),
        "Orbax": (save_orbax, lambda path: orbax.restore(path, state)),
    }
    costs: dict[str, list[Any]] = {name: [] for name in tools}
    for _ in range(3):
        for name, actions in tools.items():
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "run")
                costs[name].append([measure(functools.partial(act, path)) for act in actions])
    return {
        name: [
            cell
            for runs in zip(*rounds, strict=True)
            for cell in show(statistics.median(s for s, _ in runs), max(rise for _, rise in runs))
        ]
        for name, rounds in costs.items()
    }


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def save_model(path: Path, width: int) -> Any:
    """Writes a checkpoint, and gives the abstract parameters."""
    minopt.save(path, ADAM.init_fn(params := models.transformer(width)), 0)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params]


def weights_alone(path: Path, like: Any) -> list[str]:
    """`load_params`: its time, what it reads, and its memory beyond that of the result."""
    sizes = [x.size * x.dtype.itemsize for x in like]
    jax.device_put(0.0).block_until_ready()  # Starts the backend.
    before = bytes_read()
    seconds, memory = measure(lambda: minopt.load_params(path, like))
    share = (bytes_read() - before) / path.stat().st_size
    megabytes = [f"{size / 1e6:.0f} MB" for size in (memory - sum(sizes), max(sizes))]
    return [harness.seconds(seconds), f"{share:.1%}", *megabytes]


def first_params(count: int) -> list[str]:
    state = jax.block_until_ready(ADAM.init_fn(models.many_leaves(count)))
    first, *later = (measure(lambda: ADAM.params_fn(state)) for _ in range(10))
    return [*show(*first), harness.seconds(statistics.median(s for s, _ in later))]


def alone(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


if __name__ == "__main__":
    harness.print_machine("orbax-checkpoint")
    widths = {"11.7M weights": 256, "119M weights": 880}
    stages = "Init", "First call", "Step", "Unpack and pack"
    harness.header("Tree", *(f"{stage}: {cost}" for stage in stages for cost in ("time", "memory")))
    for count in (1000, 10_000):
        harness.row([f"{count:,} leaves", *alone(training, models.many_leaves, count)])
    for name, width in widths.items():
        harness.row([name, *alone(training, models.transformer, width)])
    harness.header(
        "Tree", "Tool", "Time to save", "Memory to save", "Time to load", "Memory to load"
    )
    for name, width in widths.items():
        for tool, cells in alone(checkpoints, width).items():
            harness.row([name, tool, *cells])
    harness.header("Tree", "load_params", "Of the file", "Extra memory", "Largest array")
    for name, width in widths.items():
        with tempfile.TemporaryDirectory() as folder:
            like = alone(save_model, Path(folder, "run"), width)
            harness.row([name, *alone(weights_alone, Path(folder, "run"), like)])
    harness.header("Tree", "First get_params without jit", "Its memory", "A later one")
    for count in (1000, 10_000):
        harness.row([f"{count:,} leaves", *alone(first_params, count)])
