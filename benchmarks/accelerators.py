"""What XLA's compilers for an H100 and a TPU v5e make of minopt and of optax.

Run it with `make accelerators`. Give the names of groups to compile only those. To add a
case, add a line to `accelerator_cases.py`.
"""

import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import compilers
import harness
import jax
import jax.numpy as jnp
import numpy as np
from accelerator_cases import Case, Model, groups
from compilers import Counts
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# Less work on the machine code, which comes after everything that is counted.
GPU_OPTIONS = {"xla_gpu_disable_gpuasm_optimizations": True}


def compile_step(triple: Any, case: Case, devices: Sequence[Any]) -> Any:
    """An update, or a whole step if the case has a loss, with the state donated."""
    init, update, get_params = triple
    model = case.model
    mesh = Mesh(np.array(devices[: case.devices]), ("data",))

    def place(x: Any) -> Any:
        spec = PartitionSpec("data") if x.ndim > 1 and case.devices > 1 else PartitionSpec()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    def step(i: jax.Array, state: Any, given: Any) -> Any:
        grads = jax.grad(model.loss)(get_params(state), given) if model.loss else given
        return update(i, grads, state)

    i, state, given = jax.tree.map(
        place,
        (
            jax.ShapeDtypeStruct((), jnp.int32),
            jax.eval_shape(init, model.params),
            model.params if model.batch is None else model.batch,
        ),
    )
    shardings = jax.tree.map(lambda x: x.sharding, state)
    lowered = jax.jit(step, donate_argnums=1, out_shardings=shardings).lower(i, state, given)
    return lowered.compile(GPU_OPTIONS if devices[0].platform != "tpu" else None)


def weights(model: Model) -> int:
    return sum(x.size for x in jax.tree.leaves(model.params))


def cells(case: Case, gpus: Sequence[Any], tpus: Sequence[Any]) -> list[str]:
    triples = [triple for triple in (case.ours, case.theirs) if triple is not None]
    gpu, tpu = (
        [compilers.count(compile_step(triple, case, devices)) for triple in triples]
        for devices in (gpus, tpus)
    )

    def pair(counts: list[Counts], show: Callable[[Counts], Any]) -> str:
        return " / ".join(str(show(c)) for c in counts)

    def temporaries(c: Counts) -> str:
        return f"{c.temporary_bytes * case.devices / weights(case.model):.2f}"

    cycles = pair(tpu, lambda c: f"{c.cycles / 1000:,.0f}")
    if any(c.waits for c in tpu):  # The sum takes no account of how often those run.
        cycles += " (branch or loop)"
    elif case.theirs is not None:
        cycles += f" ({tpu[0].cycles / tpu[1].cycles:.2f}×)"
    found = [
        pair(gpu, lambda c: c.kernels),
        pair(gpu, lambda c: c.waits),
        pair(gpu, temporaries),
        pair(tpu, temporaries),
        cycles,
    ]
    if case.devices > 1:
        found += [pair(counts, lambda c: c.collectives) for counts in (gpu, tpu)]
    return found


def main(names: list[str]) -> None:
    start = time.perf_counter()
    gpus, tpus = compilers.devices()
    table = groups()
    if unknown := set(names) - set(table):
        sys.exit(f"unknown groups {sorted(unknown)}; choose from {list(table)}")
    print(", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "libtpu", "optax")))
    print("Each cell is minopt / optax. Bytes are temporary bytes a weight.")
    for name in names or table:
        titles = ["H100 kernels", "H100 waits", "H100 bytes", "TPU bytes", "TPU kilocycles"]
        if any(case.devices > 1 for case in table[name]):
            titles += ["H100 collectives", "TPU collectives"]
        harness.header(name.capitalize(), *titles)
        for case in table[name]:
            harness.row([case.name, *cells(case, gpus, tpus)])
    print(f"\nCompiled in {harness.seconds(time.perf_counter() - start)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
