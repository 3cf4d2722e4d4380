"""Runs a rule that knows nothing of shardings on a mesh whose axes are explicit."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._base.arrays import is_split
from .._base.owners import mesh_of
from .._base.types import Array, Buffers
from .._recipes.stage import Scope


def placed(
    run: Callable[..., Buffers], scope: Scope, grads: Buffers, cells: Buffers, deals: bool
) -> Buffers:
    """On an explicit mesh, lets XLA place what a rule computes, such as a matrix product.

    That is needed if a cell is sharded, or if the rule `deals` even replicated matrices out.
    """
    arrays = jax.tree.leaves(cells)
    mesh = mesh_of(arrays)
    if not (any(map(is_split, arrays)) or (deals and mesh is not None and mesh.explicit_axes)):
        return run(scope, grads, cells)
    return automatically(run, scope, jax.tree.map(spec_of, cells), grads, cells)


def spec_of(x: Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def automatically(run: Callable[..., Buffers], scope: Scope, specs: Any, *trees: Any) -> Buffers:
    """`run(scope, *trees)` as if their mesh were automatic. The result has these `specs`."""
    mesh = mesh_of(jax.tree.leaves(trees))
    # Whatever is traced must be an argument, or it would keep the explicit mesh in its type.
    live = {name: getattr(scope, name) for name in ("inputs", "adjustable", "step", "age", "given")}
    automatic = jax.sharding.auto_axes(
        lambda live, *trees: run(scope._replace(**live), *trees),
        out_sharding=jax.tree.map(functools.partial(NamedSharding, mesh), specs),
    )
    return jax.jit(automatic)(live, *trees)  # This mesh is abstract: `jit` finds its devices.
