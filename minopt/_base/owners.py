"""Gives each device of a mesh whole matrices of its own.

Inside jit, an array on an automatic mesh knows its mesh but not its sharding. So all that is
said here is where the stack goes, and XLA finds the way there and back.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from . import workarounds
from .arrays import is_inexact
from .types import Array

Arrays = list[Array]  # Those of one work. All begin with the stack's axes, or are scalars.
Function = Callable[..., Any]
Shape = tuple[int, ...]

UNCONSTRAINED = PartitionSpec.UNCONSTRAINED


def mesh_of(arrays: Arrays) -> Any:
    """The mesh over which these arrays may be spread, or None, as inside `shard_map`."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.manual_axes else mesh


def map_as_one_stack(
    each: Function, stack: Shape, works: list[Arrays], mesh: Any = None
) -> list[Any]:
    """Runs `each` once, on all works as one long stack."""
    axis, count = len(stack), len(works) * math.prod(stack)

    def together(x: Array) -> Array:
        """Keeps the works on the same devices, so that they travel as one array."""
        return x if mesh is None else _place(mesh, x, *[UNCONSTRAINED] * axis, None)

    def join(*arrays: Array) -> Array:
        # The works go after the stack, so that a stack which is sharded stays so.
        x = jnp.stack([x if x.ndim else jnp.broadcast_to(x, stack) for x in arrays], axis)
        return together(x).reshape(count, *x.shape[axis + 1 :])

    def split(x: Array) -> Arrays:
        x = together(x.reshape(*stack, len(works), *x.shape[1:]))
        return [lax.index_in_dim(x, n, axis, keepdims=False) for n in range(len(works))]

    leaves, structure = jax.tree.flatten(each(*map(join, *works)))
    columns = [split(x) for x in leaves]
    return [structure.unflatten(column[n] for column in columns) for n in range(len(works))]


def map_on_owners(each: Function, stack: Shape, works: list[Arrays]) -> list[Any]:
    """Deals the matrices out to the devices, runs `each` there, and brings the results back."""
    mesh, count = mesh_of(works[0]), len(works) * math.prod(stack)
    names, padding = mesh.axis_names, -count % mesh.size

    def halfway(x: Array, n: int) -> Array:
        return _place(mesh, x, *[UNCONSTRAINED] * n, *names[n:], None)

    def deal(x: Array) -> Array:
        if padding:  # With copies, since zeros could make a function fail.
            copies = jnp.broadcast_to(x[:1], (padding, *x.shape[1:]))
            x = _place(mesh, jnp.concatenate([x, copies]), None)
        x = x.reshape(*mesh.axis_sizes, len(x) // mesh.size, *x.shape[1:])
        # One axis of the mesh at a time. Otherwise XLA gathers the whole stack on every device.
        for n in reversed(range(len(names))):
            x = halfway(_fence(mesh, x, n), n)
        return x

    def collect(x: Array) -> Array:
        for n in range(len(names)):
            x = _fence(mesh, halfway(x, n), n)
        x = x.reshape(count + padding, *x.shape[len(names) + 1 :])
        return _place(mesh, x, None)[:count] if padding else x

    def on_device(*arrays: Array) -> Any:
        results = each(*(x[(0,) * len(names)] for x in arrays))
        return jax.tree.map(lambda x: x[(None,) * len(names)], results)

    def on_owners(*arrays: Array) -> Any:
        spec = PartitionSpec(*names)
        run = jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return jax.tree.map(collect, run(*map(deal, arrays)))

    results = map_as_one_stack(on_owners, stack, works, mesh)
    return [_with_partners(_alike, *pair) for pair in zip(results, works, strict=True)]


def _place(mesh: Any, x: Array, *first: Any) -> Array:
    spec = PartitionSpec(*first, *[UNCONSTRAINED] * (x.ndim - len(first)))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _fence(mesh: Any, x: Array, axis: int) -> Array:
    """Returns `x`, but keeps the owners' sharding of this axis from spreading across it."""
    if not is_inexact(x.dtype):  # Counters and keys are small.
        return _place(mesh, x, *[UNCONSTRAINED] * axis, None)
    return workarounds.block_sharding_propagation(x, axis)


def _alike(x: Array, partner: Array | None) -> Array:
    """Returns `x`, sharded as its partner is if it has one of the same shape and dtype."""
    if partner is None or (partner.shape, partner.dtype) != (x.shape, x.dtype):
        return x
    return workarounds.shard_like(x, partner)


def _with_partners(function: Function, result: Any, work: Arrays) -> Any:
    """Maps over a result's arrays, each with the work's array in the same place, or None."""
    leaves, structure = jax.tree.flatten(result)
    return structure.unflatten(map(function, leaves, itertools.chain(work, itertools.repeat(None))))


def map_with_automatic_axes(
    function: Function, stack: Shape, result: Any, works: list[Arrays]
) -> list[Any]:
    """`function(works)` on an explicit mesh, where XLA may then place what lies between.

    `result` has the shapes of one matrix's result.
    """

    def spec(x: Any, partner: Array | None) -> PartitionSpec:
        fits = partner is not None and partner.shape == stack + x.shape
        return jax.typeof(partner).sharding.spec if fits else PartitionSpec()

    specs = [_with_partners(spec, result, work) for work in works]
    return workarounds.with_automatic_axes(function, mesh_of(works[0]), specs)(works)


def with_fallback_under_transforms(
    usual: Function, other: Function, works: list[Arrays]
) -> list[Any]:
    """`usual(works)`, but `other` under `vmap`, whose own axis may be what the mesh shards."""
    # Tracing turns what the functions close over into arguments, which these rules need.
    try:
        first, results = jax.make_jaxpr(usual, return_shape=True)(works)
    except ValueError:  # `shard_map` refuses an explicit axis that a `vmap` around it has taken.
        return other(works)
    traces = first, jax.make_jaxpr(other)(works)
    values, structure = jax.tree.flatten(([t.consts for t in traces], jax.tree.leaves(works)))

    def run(n: int, *values: Array) -> Arrays:
        closures, arrays = structure.unflatten(values)
        return jax.core.eval_jaxpr(traces[n].jaxpr, closures[n], *arrays)

    def vmap_rule(size: int, batched: list[bool], *values: Array) -> Any:
        new = jax.vmap(functools.partial(run, 1), [0 if b else None for b in batched])(*values)
        return new, [True] * len(new)

    def jvp_rule(values: Any, slopes: Any) -> Any:
        """`other` here too: a function with a rule for `vmap` has no reverse mode."""
        # The rest stay constants: a slope of 0 times an infinite derivative would be NaN.
        moving = {n: s for n, s in enumerate(slopes) if not isinstance(s, SymbolicZero)}
        moved = {n: values[n] for n in moving}
        return jax.jvp(lambda m: run(1, *map(m.get, itertools.count(), values)), [moved], [moving])

    batchable = jax.custom_batching.custom_vmap(functools.partial(run, 0))
    batchable.def_vmap(vmap_rule)
    function = jax.custom_jvp(lambda *values: batchable(*values))
    function.defjvp(jvp_rule, symbolic_zeros=True)
    return jax.tree.structure(results).unflatten(function(*values))
