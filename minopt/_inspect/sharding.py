"""Derives the shardings of a state's arrays from those of its parameters."""

import math
import warnings
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._numerics.checks import describe
from .._numerics.coding import Coded, is_coded
from .._numerics.paths import broadcast_prefix
from .._state.grams import gram_sharding, is_gram
from .._state.layout import Layout
from .._state.node import Node, map_buffers, map_nodes, read_params, require_findable_weights
from .._state.state import OptimizerState, layout_and_root, make_state


def _sharding_of_scales(sharding: Any, shape: tuple[int, ...]) -> Any:
    """Returns the sharding for an 8-bit slot's scales, of this `shape`, given that of its codes.

    It is the same, except that the last axis is replicated if its blocks do not divide evenly among
    the devices.
    """
    spec = getattr(sharding, "spec", sharding)
    if not isinstance(spec, PartitionSpec) or len(spec) < len(shape) or spec[-1] is None:
        return sharding
    axis_sizes = getattr(sharding, "mesh", jax.sharding.get_abstract_mesh()).shape
    if shape[-1] % math.prod(axis_sizes.get(axis, 1) for axis in jax.tree.leaves(spec[-1])) == 0:
        return sharding
    shorter = PartitionSpec(*spec[:-1])
    return shorter if spec is sharding else sharding.update(spec=shorter)


def _replicated(shardings: list[Any]) -> Any:
    """Returns a sharding that replicates an array over the mesh of the first of `shardings`.

    It has their memory kind if they all agree on one. A first sharding that is neither a
    `NamedSharding` nor a `PartitionSpec` is returned as it is.
    """
    first = shardings[0] if shardings else None
    if isinstance(first, PartitionSpec):
        return PartitionSpec()
    if isinstance(first, NamedSharding):
        memory_kind = first.memory_kind if len(_memory_kinds(shardings)) == 1 else None
        return NamedSharding(first.mesh, PartitionSpec(), memory_kind=memory_kind)
    return first


def _memory_kinds(shardings: list[Any]) -> set[str]:
    """Returns the memory kinds of these shardings, with the device's default where one has none."""
    default = jax.local_devices()[0].default_memory().kind
    return {getattr(sharding, "memory_kind", None) or default for sharding in shardings}


def _shardings_per_leaf(name: str, prefix: Any, layout: Layout, defaults: list[Any]) -> list[Any]:
    """Returns a sharding for each parameter from a tree prefix, or its default where that is None.

    `name` is the argument that errors blame.
    """
    given = broadcast_prefix(name, prefix, layout.tree_def.unflatten(range(len(layout.leaves))))
    shardings = [old if new is None else new for new, old in zip(given, defaults, strict=True)]
    for path, sharding in zip(layout.names, shardings, strict=True):
        if not isinstance(sharding, jax.sharding.Sharding | PartitionSpec):
            raise TypeError(f"expected a sharding for {path} in {name}, got {describe(sharding)}")
    return shardings


def _check_divides_shape(path: str, shape: tuple[int, ...], sharding: Any) -> None:
    """Raises, naming the leaf, if a sharding from the `slots` argument does not divide its shape.

    One sharding is often given for all slots, and JAX's own error would name no leaf.
    """
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"slots gives {path} the sharding {sharding.spec}, which does not divide its shape "
            f"{shape}: give it another, or None to keep that of its weights"
        ) from error


def state_shardings(
    state: OptimizerState, param_shardings: Any, *, slots: Any = None
) -> OptimizerState:
    """A sharding for each array of `state`, as `jit` takes for `out_shardings`.

    A slot with its parameter's shape is sharded as that parameter is. A sharded parameter's
    square matrices, such as SOAP's bases, are spread along their stack or their rows. Shared
    buffers, counters and other slots are replicated. All keep their parameters' `memory_kind`.

    Args:
        state: a state, perhaps from `jax.eval_shape`.
        param_shardings: a tree, or a tree prefix, of `NamedSharding`s or `PartitionSpec`s.
        slots: another, which takes its place for every slot but the weights, except where
            it holds None.

    >>> state = minopt.momentum(0.1, 0.9).init_fn(jnp.ones((8, 4)))
    >>> [tuple(spec) for spec in jax.tree.leaves(minopt.state_shardings(state, jax.P("d")))]
    [('d',), ('d',)]
    """
    layout, root = layout_and_root(state)
    if slots is not None:
        require_findable_weights(root)
    no_defaults = [None] * len(layout.leaves)
    for_weights = _shardings_per_leaf("param_shardings", param_shardings, layout, no_defaults)
    for_slots = _shardings_per_leaf("slots", slots, layout, for_weights)
    for_counters = _replicated(for_weights or jax.tree.leaves(param_shardings))
    weights = read_params(root)

    def buffer_shardings(node: Node, name: str, key: str, value: Any) -> Any:
        """Returns a sharding for each array in `value`, which a slot holds for one buffer."""
        indices = layout.leaf_indices[key]
        shardings = [(for_weights if name == "params" else for_slots)[n] for n in indices]
        if len(memory_kinds := _memory_kinds(shardings)) > 1:
            warnings.warn(
                f"{layout.names[indices[0]]} shares a buffer with other leaves, so they cannot "
                f"lie in {' and '.join(sorted(memory_kinds))} memory: use minopt.unfused(opt)",
                stacklevel=1,
            )
        shape = weights[key].shape if key in weights else jax.tree.leaves(value)[0].shape

        def array_sharding(x: Any) -> Any:
            if is_coded(x):
                if x.scales is None:
                    return Coded(shardings[0], x.scales)
                return Coded(shardings[0], _sharding_of_scales(shardings[0], x.scales.shape))
            if is_gram(x, shape, value, node.role(name)):
                return gram_sharding(shardings[0], x.shape) or _replicated(shardings)
            if len(shardings) > 1 or x.shape != shape:
                return _replicated(shardings)
            is_from_slots_argument = shardings[0] is not for_weights[indices[0]]
            if is_from_slots_argument and isinstance(shardings[0], NamedSharding):
                _check_divides_shape(layout.names[indices[0]], shape, shardings[0])
            return shardings[0]

        return jax.tree.map(array_sharding, value, is_leaf=is_coded)

    def counter_shardings(node: Node) -> Node:
        return node.with_counters(jax.tree.map(lambda _: for_counters, node.counters))

    return make_state(layout, map_nodes(counter_shardings, map_buffers(buffer_shardings, root)))
