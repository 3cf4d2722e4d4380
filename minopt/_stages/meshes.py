"""Runs a stage, which knows nothing of shardings, on a mesh.

If the axes are explicit, a sharding is part of an array's type, and JAX refuses an operation whose
result could be sharded in several ways, such as a product over a sharded axis. So the rule is run
with the axes made automatic, which lets XLA choose, and its results get the state's shardings.

Inside `shard_map`, an array's type says along which mesh axes it differs between devices, but not
which of its own axes is split. So an update that would move or combine one shard's elements is
refused.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .._arguments.recipe import Recipe
from .._matrices.owners import mesh_of
from .._numerics import workarounds
from .._numerics.arrays import is_explicitly_sharded, is_traced, known_sharding, with_sharding
from .._numerics.jaxprs import equations
from .._numerics.mixing import mixing_primitives
from .._numerics.types import Array, Buffers
from .._state.grams import is_gram
from .._state.node import Node, map_nodes, read_params
from .context import StageContext

# The fields of a `StageContext` that a rule reads and that may hold tracers.
_TRACED_FIELDS = ("inputs", "adjustables", "step", "update_count", "call_count", "given")


def on_shards(
    node: Node, run: Callable[..., Buffers], spreads_matrices: bool
) -> Callable[..., Buffers]:
    """Returns a rule's `run(context, grads, array_states)` in a form that is safe on any mesh.

    It gets automatic axes if an array of the state is explicitly sharded. If the rule
    `spreads_matrices` over the devices, it needs them on any explicit mesh, even if all arrays are
    replicated.
    """

    def run_safely(context: StageContext, grads: Buffers, array_states: Buffers) -> Buffers:
        refuse_mixing(node, context, array_states, lambda: run(context, grads, array_states))
        arrays = jax.tree.leaves(array_states)
        is_sharded = any(map(is_explicitly_sharded, arrays))
        if is_sharded or (spreads_matrices and mesh_of(arrays).explicit_axes):
            specs = jax.tree.map(spec_of, array_states)
            return run_with_automatic_axes(run, context, specs, grads, array_states)
        return run(context, grads, array_states)

    return run_safely


def spec_of(x: Array) -> PartitionSpec:
    """Returns the `PartitionSpec` in the type of `x`, which names only explicit axes."""
    return jax.typeof(x).sharding.spec


def with_counters_on_mesh(root: Node, weights: Buffers) -> Node:
    """Returns a fresh `root` with its scalar counters replicated over the mesh of the weights.

    That is where an update puts them, and where Orbax must restore them.
    """
    shardings = [known_sharding(x) for x in weights.values() if not is_traced(x)]
    if not (mesh := next((sharding.mesh for sharding in shardings if sharding), None)):
        return root

    def replicate(x: Any) -> Any:
        return x if is_traced(x) or x.ndim else with_sharding(x, jax.NamedSharding(mesh, jax.P()))

    return map_nodes(lambda node: node.with_counters(jax.tree.map(replicate, node.counters)), root)


def has_slots_sharded_unlike_weights(root: Node) -> bool:
    """Returns whether, on an explicit mesh, some slot has another sharding than its weights have.

    That is so in ZeRO-1, where even elementwise arithmetic mixes shardings. Gram matrices do not
    count, since their rule shards them itself.
    """
    weights = read_params(root)
    if not mesh_of(list(weights.values())).explicit_axes:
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


_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "reduce_scatter")


def shard_axes(weights: Buffers) -> dict[str, frozenset[Any]]:
    """Returns, inside `shard_map`, the mesh axes along which each buffer of weights differs."""
    return {key: workarounds.varying_axes(x) for key, x in weights.items()}


def replica_axes(template: Recipe) -> frozenset[Any]:
    """Returns the axes along which the wrappers in a nest say that devices hold replicas."""
    return frozenset(axis for part in template.walk() for axis in part.replica_axes)


def inside(template: Recipe, context: StageContext) -> StageContext:
    """Returns the context within a wrapper, where an axis that it averages over splits nothing."""
    axes = template.replica_axes
    return context._replace(shard_axes={k: x - axes for k, x in context.shard_axes.items()})


def refuse_mixing(
    node: Node, context: StageContext, keys: Iterable[str], update: Callable[[], Any]
) -> None:
    """Raises if `update` moves or combines the elements of one shard of these buffers.

    It is let through if it communicates between devices, or if its counts differ between them
    too, which shows that each has a model of its own.
    """
    counts = [x for x in jax.tree.leaves(node.counters) if x.dtype == "int32"]
    counts += jax.tree.leaves((context.update_count, context.call_count))
    separate = frozenset().union(*map(workarounds.varying_axes, counts))
    sharded = {
        key: axes for key in keys if (axes := context.shard_axes.get(key, separate) - separate)
    }
    if not sharded:
        return
    axes = frozenset().union(*sharded.values())
    jaxpr = jax.make_jaxpr(update)()
    if any(step.primitive.name.startswith(_COLLECTIVES) for step in equations(jaxpr)):
        return
    if any(mixing_primitives(jaxpr, lambda x: workarounds.varying_axes(x) & axes, are_shards=True)):
        name = context.layout.names[context.layout.leaf_indices[min(sharded)][0]]
        raise TypeError(
            f"inside shard_map, {node.maker_name} would see only one shard of {name}, which is "
            f"split along {min(axes, key=str)!r}: call opt_update outside shard_map. If each "
            "device is meant to have a separate model, or whole matrices of a stack, pass "
            "check_vma=False to shard_map"
        )
