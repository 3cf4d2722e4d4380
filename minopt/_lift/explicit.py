"""Runs a rule that knows nothing of shardings on a mesh whose axes are explicit."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .._base import workarounds
from .._base.arrays import is_explicitly_sharded
from .._base.owners import mesh_of
from .._base.types import Array, Buffers
from .._recipes.stage import StageContext
from .._state.grams import is_gram
from .._state.node import Node, read_params


def run_automatically_if_sharded(
    run: Callable[..., Buffers],
    context: StageContext,
    grads: Buffers,
    array_states: Buffers,
    deals: bool,
) -> Buffers:
    """On an explicit mesh, lets XLA place what a rule computes, such as a matrix product.

    That is needed if a cell is sharded, or if the rule `deals` even replicated matrices out.
    """
    arrays = jax.tree.leaves(array_states)
    mesh = mesh_of(arrays)
    if not (
        any(map(is_explicitly_sharded, arrays))
        or (deals and mesh is not None and mesh.explicit_axes)
    ):
        return run(context, grads, array_states)
    return run_with_automatic_axes(
        run, context, jax.tree.map(spec_of, array_states), grads, array_states
    )


def spec_of(x: Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def has_slots_sharded_apart(root: Node) -> bool:
    """Returns whether, on an explicit mesh, a slot is sharded otherwise than its weights are.

    That is so in ZeRO-1. Gram matrices do not count, since their rule places them itself.
    """
    weights = read_params(root)
    mesh = mesh_of(list(weights.values()))
    if mesh is None or not mesh.explicit_axes:
        return False
    return any(
        x.shape == weights[key].shape
        and spec_of(x) != spec_of(weights[key])
        and not is_gram(x, x.shape, slot, node.role(name))
        for node in root.walk()
        for name, buffers in node.slots.items()
        for key, slot in buffers.items()
        if key in weights
        for x in jax.tree.leaves(slot)
    )


def run_with_automatic_axes(
    run: Callable[..., Buffers], context: StageContext, specs: Any, *trees: Any
) -> Buffers:
    """`run(scope, *trees)` as if their mesh were automatic. The result has these `specs`."""
    mesh = mesh_of(jax.tree.leaves(trees))
    live = {
        name: getattr(context, name) for name in ("inputs", "adjustable", "step", "age", "given")
    }
    automatic = workarounds.with_automatic_axes(
        lambda live, *trees: run(context._replace(**live), *trees), mesh, specs
    )
    return automatic(live, *trees)
