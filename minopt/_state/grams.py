"""Chooses shardings for the square matrices that a rule keeps, such as SOAP's Gram matrices."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from .._numerics.arrays import known_sharding, with_sharding
from .._numerics.types import Buffers
from .node import Node, map_buffers


def is_gram(x: Any, weights_shape: tuple[int, ...], slot: Any, role: str) -> bool:
    """Returns whether `x` is a square matrix, or a stack of them, and not a value for each weight.

    `x` is a leaf of the pytree `slot`, which is what a slot of this `role` holds for one buffer.
    """
    shape: Any = getattr(x, "shape", ())
    if not 2 <= len(shape) <= len(weights_shape) or shape[-1] != shape[-2]:
        return False
    # The Gram matrices of square weights have the weights' shape. They are recognized by being one
    # of several arrays in a slot whose role is "exact".
    return shape != weights_shape or (role == "exact" and slot is not x)


def gram_sharding(weights_sharding: Any, shape: tuple[int, ...]) -> Any:
    """Returns the sharding for Gram matrices of this shape, or None if they are not to be sharded.

    They are sharded only if their weights are, and then over all devices of the mesh, along the
    first axis that divides evenly: an axis of the stack, or else the rows. The result is a
    `PartitionSpec` if `weights_sharding` is one.
    """
    spec = getattr(weights_sharding, "spec", weights_sharding)
    mesh = getattr(weights_sharding, "mesh", jax.sharding.get_abstract_mesh())
    if not isinstance(spec, PartitionSpec) or mesh.empty or mesh.manual_axes or not any(spec):
        return None
    axis = next((n for n, size in enumerate(shape[:-1]) if size % mesh.size == 0), None)
    if axis is None:
        return None
    gram_spec = PartitionSpec(*[None] * axis, mesh.axis_names)
    return gram_spec if spec is weights_sharding else weights_sharding.update(spec=gram_spec)


def shard_gram_matrices(node: Node, params: Buffers, roles: Any) -> Node:
    """Returns a rule's fresh node, with its Gram matrices sharded as `state_shardings` would."""

    def shard_slot(node: Node, name: str, key: str, slot: Any) -> Any:
        def shard_if_gram(x: Any) -> Any:
            if not is_gram(x, params[key].shape, slot, roles.get(name, "")):
                return x
            return with_sharding(x, gram_sharding(known_sharding(params[key]), x.shape))

        return jax.tree.map(shard_if_gram, slot)

    return map_buffers(shard_slot, node)
