"""Where the square matrices that a rule keeps, such as Gram matrices, go on a mesh."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from .._base.arrays import known_sharding, with_sharding
from .._base.types import Array, Buffers
from .node import Node


def is_gram(x: Any, weights: tuple[int, ...], slot: Any, role: str) -> bool:
    """Whether `x`, in this slot, is square matrices and no entry for each weight."""
    shape: Any = getattr(x, "shape", ())
    if not 2 <= len(shape) <= len(weights) or shape[-1] != shape[-2]:
        return False
    # Those of square weights have their shape by chance, but come in an exact list.
    return shape != weights or (role == "exact" and slot is not x)


def gram_sharding(of_weights: Any, shape: tuple[int, ...]) -> Any:
    """Over all devices if the weights are sharded: along the stack, else by rows, else None."""
    spec = getattr(of_weights, "spec", of_weights)
    mesh = getattr(of_weights, "mesh", jax.sharding.get_abstract_mesh())
    if not isinstance(spec, PartitionSpec) or mesh.empty or mesh.manual_axes or not any(spec):
        return None
    axis = next((n for n, size in enumerate(shape[:-1]) if size % mesh.size == 0), None)
    if axis is None:
        return None
    sharded = PartitionSpec(*[None] * axis, mesh.axis_names)
    return sharded if spec is of_weights else of_weights.update(spec=sharded)


def shard_gram_matrices(node: Node, params: Buffers, roles: Any) -> Node:
    """A rule's fresh node, with its Gram matrices where `state_shardings` would put them."""

    def place(name: str, weights: Array, slot: Any) -> Any:
        def one(x: Any) -> Any:
            if not is_gram(x, weights.shape, slot, roles.get(name, "")):
                return x
            return with_sharding(x, gram_sharding(known_sharding(weights), x.shape))

        return jax.tree.map(one, slot)

    slots = {
        name: {key: place(name, params[key], slot) for key, slot in buffers.items()}
        for name, buffers in node.slots.items()
    }
    return node.with_slots(slots)
