"""XLA's compilers for an H100 and a TPU v5e, run without either device, and what they count."""

import dataclasses
import importlib.util
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "H100"
"""

# libtpu reads these in place of asking the network about its host.
TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}

WAITS = {"conditional", "while"}
COLLECTIVES = {"all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"}
# These only name memory that is already there, or run other computations.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "call", "after-all"}


def require_no_network(interfaces: Path = Path("/proc/self/net/dev")) -> None:
    """Exits unless this process's network namespace has nothing but a loopback."""
    if not interfaces.exists():
        sys.exit(f"no compiler was started: {interfaces} is needed to check the network")
    names = {line.split(":")[0].strip() for line in interfaces.read_text().splitlines()[2:]}
    if names != {"lo"}:
        sys.exit(
            f"no compiler was started, since the TPU's would use the network: the interfaces "
            f"here are {sorted(names)}. Use the Makefile's targets, which cut the network off"
        )


def _start_plugins() -> None:
    require_no_network()
    os.environ.update(TPU_ENVIRONMENT, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


def h100s() -> Sequence[Any]:
    """Four H100s, which can be compiled for but run nothing."""
    _start_plugins()
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x4")
    return topology.devices


def tpus() -> Sequence[Any]:
    """Four such TPUs, or none if libtpu is not installed."""
    if importlib.util.find_spec("libtpu") is None:
        return []
    _start_plugins()
    return topologies.get_topology_desc("v5e:2x2", platform="tpu").devices


@dataclasses.dataclass
class Counts:
    """Both sides of a branch count, and a loop's body counts once.

    Only `moved_bytes` multiplies out the loops of known length.
    """

    kernels: int
    waits: int
    collectives: int
    temporary_bytes: int
    moved_bytes: int
    cycles: int


def _instructions(text: str, kernels: bool = False) -> Iterator[tuple[str, str, int]]:
    """Each instruction's opcode and line, and how often the loops of known length run it.

    Those that are part of a kernel are left out, unless `kernels` asks for them.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    pending = [(name, 1) for name in re.findall(r"^ENTRY %(\S+)", text, re.M)]
    while pending:
        body, times = pending.pop()
        for line in bodies[body].splitlines():
            if not (found := re.search(r" = .*? ([a-z][a-z-]*)\(", line)):
                continue
            yield found[1], line, times
            if found[1] in {*WAITS, "call", "async-start"} or (kernels and found[1] == "fusion"):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                names = re.findall(r"%([\w.-]+)", line[found.end() :])
                pending += [
                    (n, times * int(trips[1] if trips else 1)) for n in names if n in bodies
                ]


def _types(text: str) -> dict[str, str]:
    """The type of each instruction's result, by the instruction's name."""
    return dict(re.findall(r"%(\S+) = (.*?) [a-z][a-z-]*\(", text))


def _shapes(text: str) -> list[list[int]]:
    return [[int(n) for n in axes.split(",") if n] for axes in re.findall(r"\w\[([\d,]*)\]", text)]


def work(compiled: Any) -> Counter[str]:
    """What one CPU device does in a program on float32, with loops multiplied out.

    `flops` are those of matrix products, and `traffic` is the bytes that collectives return.
    """
    text = compiled.as_text()
    types = _types(text)
    found: Counter[str] = Counter()
    for opcode, line, times in _instructions(text, kernels=True):
        results = _shapes(types[re.findall(r"%(\S+) = ", line)[0]])
        if opcode == "dot":
            left, axes = re.findall(r"dot\(%([\w.-]+).*lhs_contracting_dims=\{([\d,]*)", line)[0]
            inner = [_shapes(types[left])[0][int(n)] for n in axes.split(",") if n]
            found["flops"] += 2 * times * math.prod(results[0] + inner)
        elif opcode.removesuffix("-start") in COLLECTIVES:
            found["collectives"] += times
            found["traffic"] += 4 * times * sum(map(math.prod, results))
        elif opcode == "custom-call" and "syevd" in line:
            found["eigh"] += times * math.prod(results[0][:-2])
    return found


def _bytes(types: str) -> int:
    """The size of an instruction's result, from a type such as `(f32[8,2]{1,0}, pred[])`."""
    bits = [int(n or 8) for n in re.findall(r"\b[a-z]+(\d*)\[", types)]
    return sum(n * math.prod(shape) for n, shape in zip(bits, _shapes(types), strict=True)) // 8


def _moved_bytes(opcode: str, line: str, types: dict[str, str]) -> int:
    """What a kernel reads and writes, if it touches each of its arrays once and whole."""
    operands = re.findall(rf" {opcode}\((.*?)\)", line)[0]
    read = sum(_bytes(types[name]) for name in set(re.findall(r"%([\w.-]+)", operands)))
    result = types[re.findall(r"%(\S+) = ", line)[0]]
    if opcode == "custom-call":  # NVIDIA's libraries also return their scratch memory.
        result = re.sub(r"s8\[\d+\]", "", result)
    return read + _bytes(result)


def count(compiled: Any) -> Counts:
    text = compiled.as_text()
    types = _types(text)
    kernels = waits = collectives = moved_bytes = cycles = 0
    for opcode, line, times in _instructions(text):
        if opcode in WAITS:
            # The host runs a loop of known length without reading from the device.
            waits += "known_trip_count" not in line
        elif opcode.removesuffix("-start") in COLLECTIVES:
            collectives += 1
        elif opcode not in FREE and not opcode.endswith("-done") and opcode != "async-start":
            kernels += 1
            moved_bytes += times * _moved_bytes(opcode, line, types)
        cycles += sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', line)))
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return Counts(kernels, waits, collectives, temporary_bytes, moved_bytes, cycles)
