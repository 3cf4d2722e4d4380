"""Runs a rule that knows nothing of shardings on a mesh whose axes are explicit.

On such a mesh, a sharding is part of an array's type, and JAX refuses an operation whose result
could be sharded in several ways, such as a product over a sharded axis. So the rule is run with the
axes made automatic, which lets XLA choose, and its results get the shardings that the state had.
"""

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

# The fields of a `StageContext` that a rule reads and that may hold tracers.
_TRACED_FIELDS = ("inputs", "adjustables", "step", "update_count", "call_count", "given")


def run_automatically_if_sharded(
    run: Callable[..., Buffers],
    context: StageContext,
    grads: Buffers,
    array_states: Buffers,
    spreads_matrices: bool,
) -> Buffers:
    """Returns `run(context, grads, array_states)`, with automatic mesh axes if it needs them.

    It needs them if an array of the state is explicitly sharded. If the rule `spreads_matrices`
    over the devices, it needs them on any explicit mesh, even if all arrays are
    replicated.
    """
    arrays = jax.tree.leaves(array_states)
    mesh = mesh_of(arrays)
    is_sharded = any(map(is_explicitly_sharded, arrays))
    if is_sharded or (spreads_matrices and mesh is not None and mesh.explicit_axes):
        specs = jax.tree.map(spec_of, array_states)
        return run_with_automatic_axes(run, context, specs, grads, array_states)
    return run(context, grads, array_states)


def spec_of(x: Array) -> PartitionSpec:
    """Returns the `PartitionSpec` in the type of `x`, which names only explicit axes."""
    return jax.typeof(x).sharding.spec


def has_slots_sharded_unlike_weights(root: Node) -> bool:
    """Returns whether, on an explicit mesh, some slot has another sharding than its weights have.

    That is so in ZeRO-1, where even elementwise arithmetic mixes shardings. Gram matrices do not
    count, since their rule shards them itself.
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
    """Returns `run(context, *trees)`, computed with automatic mesh axes and sharded by `specs`.

    A tracer that is only closed over would keep the explicit mesh in its type. So the context's
    tracers are passed in as arguments, and put back into it inside.
    """
    mesh = mesh_of(jax.tree.leaves(trees))
    traced_fields = {name: getattr(context, name) for name in _TRACED_FIELDS}
    automatic = workarounds.with_automatic_axes(
        lambda fields, *trees: run(context._replace(**fields), *trees), mesh, specs
    )
    return automatic(traced_fields, *trees)
