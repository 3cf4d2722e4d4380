"""What XLA's compilers for an H100 and a TPU v5e make of minopt and of optax.

Run it with `make accelerators`. Give the names of groups to compile only those. To add a
case, add a line to `accelerator_cases.py`.
"""

import sys
import time
from collections.abc import Sequence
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


def least_bytes(case: Case) -> int:
    """An update must read and write the whole state, and read the gradient."""
    params = case.model.params
    state_bytes, gradient_bytes = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
        for tree in (jax.eval_shape(case.ours[0], params), params)
    )
    return 2 * state_bytes + case.gradient_reads * gradient_bytes


def columns(counts: Counts, case: Case, on_tpu: bool) -> dict[str, Any]:
    """One program's figures, by the columns' titles. Bytes are those for one weight."""
    share = case.devices / weights(case.model)
    found: dict[str, Any] = {"temporary bytes": f"{counts.temporary_bytes * share:.2f}"}
    if on_tpu:
        # The sum takes no account of how often a branch or a loop runs.
        found["kilocycles"] = f"{counts.cycles / 1000:,.0f}" + " (branches)" * bool(counts.waits)
    else:
        # A gather reads only a part of its table, and a whole step moves activations too.
        moved = f"{counts.moved_bytes * share:.1f}" if case.model.batch is None else ""
        found = {"kernels": counts.kernels, "waits": counts.waits, **found, "bytes moved": moved}
    if case.devices > 1:
        found["collectives"] = counts.collectives
    return found


def cells(case: Case, devices: Sequence[Any]) -> dict[str, Any]:
    """One row of a table: each of minopt's figures, and optax's beside it."""
    on_tpu = devices[0].platform == "tpu"
    ours, theirs = (
        columns(compilers.count(compile_step(triple, case, devices)), case, on_tpu)
        if triple
        else {}
        for triple in (case.ours, case.theirs)
    )
    row = {}
    for title, value in ours.items():
        row |= {title.capitalize(): value, f"optax's {title}": theirs.get(title, "")}
    if not on_tpu:
        least = least_bytes(case) / weights(case.model)
        row["Least bytes moved"] = f"{least:.1f}" if case.model.batch is None else ""
    return row


def main(names: list[str]) -> None:
    start = time.perf_counter()
    gpus, tpus = compilers.h100s(), compilers.tpus()
    table = groups()
    if unknown := set(names) - set(table):
        sys.exit(f"unknown groups {sorted(unknown)}; choose from {list(table)}")
    packages = ["jax", "optax", *["libtpu"] * bool(tpus)]
    print(", ".join(f"{name} {metadata.version(name)}" for name in packages))
    print("Bytes are given for one weight.")
    if not tpus:
        print("There are no counts for a TPU, since libtpu is not installed.")
    for name in names or table:
        for title, devices in {"H100": gpus, "TPU v5e": tpus}.items():
            for n, case in enumerate(table[name] if devices else []):
                row = cells(case, devices)
                if n == 0:
                    harness.header(f"{name.capitalize()}, {title}", *row)
                harness.row([case.name, *row.values()])
    print(f"\nCompiled in {harness.seconds(time.perf_counter() - start)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
