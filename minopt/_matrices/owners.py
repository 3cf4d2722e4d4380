"""Spreads matrices over a mesh, so that each is computed whole on one device: its *owner*.

Inside `jit`, an array on a mesh with automatic axes knows its mesh but not its sharding. So this
module only constrains how the stack of matrices is sharded, and XLA finds the communication that
leads there and back. The words *group*, *entry* and `stack` are as in `mapping.py`.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .._numerics import workarounds
from .._numerics.arrays import is_inexact
from .._numerics.types import Array

Arrays = list[Array]  # Those of one entry. Each begins with the stack's axes, or is a scalar.
Function = Callable[..., Any]
Shape = tuple[int, ...]

UNCONSTRAINED = PartitionSpec.UNCONSTRAINED
_NO_MESH = jax.sharding.AbstractMesh((), ())


def mesh_of(arrays: Arrays) -> Any:
    """Returns the current abstract mesh, or else the first that one of these arrays' types has.

    The result is empty if there is no mesh, or if that has manual axes, as inside `shard_map`.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), _NO_MESH)
    return _NO_MESH if mesh.manual_axes else mesh


def map_as_one_stack(
    batched: Function, stack: Shape, group: list[Arrays], mesh: Any = None
) -> list[Any]:
    """Joins a group's matrices into one stack, calls `batched` once, and splits its results.

    `batched` maps over one leading axis. The result is a list with a pytree for each entry.
    """
    axis, count = len(stack), len(group) * math.prod(stack)

    def unshard_entry_axis(x: Array) -> Array:
        """Keeps the axis of the entries unsharded, so that they are sent as one array."""
        if mesh is None:
            return x
        return _constrain_leading_axes(mesh, x, *[UNCONSTRAINED] * axis, None)

    def join(*arrays: Array) -> Array:
        # The axis of the entries goes after the stack's, so that a sharded stack stays sharded.
        x = jnp.stack([x if x.ndim else jnp.broadcast_to(x, stack) for x in arrays], axis)
        return unshard_entry_axis(x).reshape(count, *x.shape[axis + 1 :])

    def split(x: Array) -> Arrays:
        x = unshard_entry_axis(x.reshape(*stack, len(group), *x.shape[1:]))
        return [lax.index_in_dim(x, n, axis, keepdims=False) for n in range(len(group))]

    leaves, structure = jax.tree.flatten(batched(*map(join, *group)))
    split_leaves = [split(x) for x in leaves]
    return [structure.unflatten(pieces[n] for pieces in split_leaves) for n in range(len(group))]


def map_on_owners(batched: Function, stack: Shape, group: list[Arrays]) -> list[Any]:
    """Sends whole matrices to each device, runs `batched` there, and brings the results back.

    The stack is padded to a multiple of the number of devices. Each array of a result is sharded
    like the input in the same position, if the two have the same shape and dtype.
    """
    mesh, count = mesh_of(group[0]), len(group) * math.prod(stack)
    names, padding = mesh.axis_names, -count % mesh.size

    def shard_from_axis(x: Array, n: int) -> Array:
        """Shards each leading axis of `x`, from the `n`th on, over the matching mesh axis."""
        return _constrain_leading_axes(mesh, x, *[UNCONSTRAINED] * n, *names[n:], None)

    def distribute(x: Array) -> Array:
        """Returns a stack with a leading axis for each mesh axis, and sharded over those."""
        if padding:  # Pad with copies of a matrix, since zeros could make a function fail.
            copies = jnp.broadcast_to(x[:1], (padding, *x.shape[1:]))
            x = _constrain_leading_axes(mesh, jnp.concatenate([x, copies]), None)
        x = x.reshape(*mesh.axis_sizes, len(x) // mesh.size, *x.shape[1:])
        # One axis of the mesh at a time. Otherwise XLA gathers the whole stack on every device.
        for n in reversed(range(len(names))):
            x = shard_from_axis(_block_propagation(mesh, x, n), n)
        return x

    def collect(x: Array) -> Array:
        """Undoes `distribute` for a result, and drops the padding."""
        for n in range(len(names)):
            x = _block_propagation(mesh, shard_from_axis(x, n), n)
        x = x.reshape(count + padding, *x.shape[len(names) + 1 :])
        return _constrain_leading_axes(mesh, x, None)[:count] if padding else x

    def on_device(*arrays: Array) -> Any:
        """Runs `batched` on one device's shard, whose leading axes all have size 1."""
        results = batched(*(x[(0,) * len(names)] for x in arrays))
        return jax.tree.map(lambda x: x[(None,) * len(names)], results)

    def on_owners(*arrays: Array) -> Any:
        spec = PartitionSpec(*names)
        run = jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return jax.tree.map(collect, run(*map(distribute, arrays)))

    results = map_as_one_stack(on_owners, stack, group, mesh)
    return [
        _map_with_partners(_shard_like_partner, result, arrays)
        for result, arrays in zip(results, group, strict=True)
    ]


def _constrain_leading_axes(mesh: Any, x: Array, *leading: Any) -> Array:
    """Returns `x` with its first axes sharded as `leading` says, and the rest left to XLA.

    Each of `leading` is an item of a `PartitionSpec`, so None keeps that axis unsharded.
    """
    spec = PartitionSpec(*leading, *[UNCONSTRAINED] * (x.ndim - len(leading)))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _block_propagation(mesh: Any, x: Array, axis: int) -> Array:
    """Returns `x` unchanged, but keeps XLA from propagating the sharding of `axis` through it.

    Otherwise the sharding over the owners would spread to the state. For an array that holds no
    floats, that axis is simply kept unsharded.
    """
    if not is_inexact(x.dtype):  # Counters and keys are small.
        return _constrain_leading_axes(mesh, x, *[UNCONSTRAINED] * axis, None)
    return workarounds.block_sharding_propagation(x, axis)


def _shard_like_partner(x: Array, partner: Array | None) -> Array:
    """Returns `x`, sharded like `partner` if there is one of the same shape and dtype."""
    if partner is None or (partner.shape, partner.dtype) != (x.shape, x.dtype):
        return x
    return workarounds.shard_like(x, partner)


def _map_with_partners(function: Function, result: Any, arrays: Arrays) -> Any:
    """Returns the pytree `result` with each leaf replaced by `function(leaf, partner)`.

    The partner of the nth leaf is the nth of the input `arrays`, or None if there are too few.
    """
    leaves, structure = jax.tree.flatten(result)
    partners = itertools.chain(arrays, itertools.repeat(None))
    return structure.unflatten(map(function, leaves, partners))


def map_with_automatic_axes(
    function: Function, stack: Shape, result_shapes: Any, group: list[Arrays]
) -> list[Any]:
    """Returns `function(group)`, run with an explicit mesh's axes made automatic.

    XLA then chooses the shardings of the intermediate values. Each array of a result is sharded
    like the input in the same position if it has that shape, and is replicated otherwise.
    `result_shapes` describes the result for a single matrix.
    """

    def result_spec(x: Any, partner: Array | None) -> PartitionSpec:
        has_same_shape = partner is not None and partner.shape == stack + x.shape
        return jax.typeof(partner).sharding.spec if has_same_shape else PartitionSpec()

    specs = [_map_with_partners(result_spec, result_shapes, arrays) for arrays in group]
    return workarounds.with_automatic_axes(function, mesh_of(group[0]), specs)(group)


def with_fallback_under_transforms(
    usual: Function, fallback: Function, group: list[Arrays]
) -> list[Any]:
    """Returns `usual(group)`, but computes `fallback(group)` under `vmap` or differentiation.

    The two must give equal results. `usual` spreads matrices over the mesh, which is wrong under a
    `vmap` whose own axis may be the one that the mesh shards.
    """
    # Tracing turns what the functions close over into arguments, which the custom rules need.
    try:
        usual_trace, result_shapes = jax.make_jaxpr(usual, return_shape=True)(group)
    except ValueError:  # `shard_map` refuses an explicit axis that a `vmap` around it has taken.
        return fallback(group)
    traces = usual_trace, jax.make_jaxpr(fallback)(group)
    jaxprs = list(map(workarounds.without_closure, traces))
    values, structure = jax.tree.flatten(([t.consts for t in traces], jax.tree.leaves(group)))

    def run_trace(n: int, *values: Array) -> Arrays:
        closures, arrays = structure.unflatten(values)
        return jax.core.eval_jaxpr(jaxprs[n], closures[n], *arrays)

    run_usual, run_fallback = functools.partial(run_trace, 0), functools.partial(run_trace, 1)

    def vmap_rule(size: int, batched: list[bool], *values: Array) -> Any:
        new = jax.vmap(run_fallback, [0 if b else None for b in batched])(*values)
        return new, [True] * len(new)

    batchable = jax.custom_batching.custom_vmap(run_usual)
    batchable.def_vmap(vmap_rule)
    function = jax.custom_jvp(lambda *values: batchable(*values))
    # It differentiates `fallback`, since a `custom_vmap` function has no reverse mode.
    function.defjvp(functools.partial(workarounds.jvp_of_some, run_fallback), symbolic_zeros=True)
    return jax.tree.structure(result_shapes).unflatten(function(*values))
