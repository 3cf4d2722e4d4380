"""Times contenders in turn, and prints Markdown tables."""

import dataclasses
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

ROUND_SECONDS = 0.12


@dataclasses.dataclass
class Contender:
    """`step(i, state, *args) -> state`, and what to call it with."""

    step: Callable[..., Any]
    state: Any
    args: tuple[Any, ...] = ()
    i: int = 0
    temporary_bytes: int | None = None

    def run(self, calls: int) -> float:
        """The mean seconds of a call."""
        start = time.perf_counter()
        for _ in range(calls):
            self.state = self.step(self.i, self.state, *self.args)
            self.i += 1
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / calls


def temporary_bytes(contender: Contender) -> int:
    compiled = contender.step.lower(0, contender.state, *contender.args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@dataclasses.dataclass
class Result:
    step: float
    first_call: float
    temporary_bytes: int | None


def race(
    makers: dict[str, Callable[[], Contender]],
    period: int = 1,
    first_calls: int = 3,
    rounds: int = 15,
) -> dict[str, Result]:
    """Medians over interleaved rounds, each a whole number of `period`s long.

    A first call is the best of `first_calls`, each with JAX's caches cleared.
    """
    first: dict[str, list[float]] = {name: [] for name in makers}
    contenders = {}
    for _ in range(first_calls):
        for name, make in makers.items():
            contenders[name] = contender = make()
            jax.block_until_ready(contender.state)
            jax.clear_caches()
            first[name].append(contender.run(1))
            if hasattr(contender.step, "lower"):
                contender.temporary_bytes = temporary_bytes(contender)
    calls = {}
    for name, contender in contenders.items():
        contender.run(period)  # Compiles again, since the caches were cleared.
        calls[name] = period * max(1, round(ROUND_SECONDS / contender.run(2 * period) / period))
    times: dict[str, list[float]] = {name: [] for name in makers}
    for _ in range(rounds):
        for name, contender in contenders.items():
            # Where its arrays lie in memory moves a step of tiny leaves by a tenth.
            contender.state = jax.block_until_ready(jax.tree.map(jnp.copy, contender.state))
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            times[name].append(contender.run(calls[name]))
    return {
        name: Result(statistics.median(times[name]), min(first[name]), c.temporary_bytes)
        for name, c in contenders.items()
    }


def seconds(value: float) -> str:
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{value * scale:.3g}'):g} {unit}"


def megabytes(value: int | None) -> str:
    return "" if value is None else f"{value / 1e6:.2f} MB"


def row(cells: Iterable[Any]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(titles)
    print("|---" * len(titles) + "|")


def race_header() -> None:
    header("Work", "Contender", "Step", "Times as long", "First call", "Temporaries")


def report(work: str, results: dict[str, Result]) -> None:
    """A row for each contender. "Times as long" is its step over that of the first one."""
    first = next(iter(results.values()))
    for name, result in results.items():
        ratio = "" if result is first else f"**{result.step / first.step:.2f}**"
        first_call = seconds(result.first_call) if result.first_call else ""
        memory = megabytes(result.temporary_bytes)
        row(
            [work if result is first else "", name, seconds(result.step), ratio, first_call, memory]
        )


def print_machine(*packages: str) -> None:
    info = Path("/proc/cpuinfo")
    lines: Sequence[str] = info.read_text().splitlines() if info.exists() else ()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", *packages))
    processor = names[0] if names else platform.machine()
    print(f"{processor}, {os.cpu_count()} cores, on {jax.devices()[0].device_kind}; {versions}")
