"""Where a state's arrays go on a mesh."""

import math
import warnings
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._base.checks import describe
from .._base.coding import Coded, is_coded
from .._base.paths import broadcast_prefix
from .._state.grams import gram_sharding, is_gram
from .._state.layout import Layout
from .._state.node import Node, map_nodes, read_params, require_params
from .._state.state import OptimizerState, layout_and_root, make_state


def _of_scales(sharding: Any, shape: tuple[int, ...]) -> Any:
    """The leaf's sharding, but whole along the last axis if its blocks do not divide evenly."""
    spec = getattr(sharding, "spec", sharding)
    if not isinstance(spec, PartitionSpec) or len(spec) < len(shape) or spec[-1] is None:
        return sharding
    sizes = getattr(sharding, "mesh", jax.sharding.get_abstract_mesh()).shape
    if shape[-1] % math.prod(sizes.get(axis, 1) for axis in jax.tree.leaves(spec[-1])) == 0:
        return sharding
    shorter = PartitionSpec(*spec[:-1])
    return shorter if spec is sharding else sharding.update(spec=shorter)


def _replicated(shardings: list[Any]) -> Any:
    """Whole on the devices of the first of these, and in their kind of memory if they have one."""
    first = shardings[0] if shardings else None
    if isinstance(first, PartitionSpec):
        return PartitionSpec()
    if isinstance(first, NamedSharding):
        kind = first.memory_kind if len(_memory_kinds(shardings)) == 1 else None
        return NamedSharding(first.mesh, PartitionSpec(), memory_kind=kind)
    return first


def _memory_kinds(shardings: list[Any]) -> set[str]:
    default = jax.local_devices()[0].default_memory().kind
    return {getattr(sharding, "memory_kind", None) or default for sharding in shardings}


def _per_leaf(name: str, prefix: Any, layout: Layout, defaults: list[Any]) -> list[Any]:
    """A sharding for each parameter, with its default where `prefix` has None."""
    given = broadcast_prefix(name, prefix, layout.tree_def.unflatten(range(len(layout.leaves))))
    shardings = [old if new is None else new for new, old in zip(given, defaults, strict=True)]
    for path, sharding in zip(layout.paths, shardings, strict=True):
        if not isinstance(sharding, jax.sharding.Sharding | PartitionSpec):
            raise TypeError(f"expected a sharding for {path} in {name}, got {describe(sharding)}")
    return shardings


def _check_fit(path: str, shape: tuple[int, ...], sharding: Any) -> None:
    """One sharding is often given for all slots, and JAX's own error would name no leaf."""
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

    >>> state = minopt.adam(0.1).init_fn(jnp.ones((8, 4)))
    >>> [tuple(spec) for spec in jax.tree.leaves(minopt.state_shardings(state, jax.P("d")))]
    [('d',), ('d',), ('d',)]
    """
    layout, root = layout_and_root(state)
    if slots is not None:
        require_params(root)
    of_params = _per_leaf("param_shardings", param_shardings, layout, [None] * len(layout.leaves))
    of_slots = _per_leaf("slots", slots, layout, of_params)
    of_counters = _replicated(of_params or jax.tree.leaves(param_shardings))
    weights = read_params(root)

    def place(node: Node, name: str, key: str, value: Any) -> Any:
        members = layout.leaf_indices[key]
        own = [(of_params if name == "params" else of_slots)[n] for n in members]
        if len(kinds := _memory_kinds(own)) > 1:
            warnings.warn(
                f"{layout.paths[members[0]]} shares a buffer with other leaves, so they cannot "
                f"lie in {' and '.join(sorted(kinds))} memory: use minopt.unfused(opt)",
                stacklevel=1,
            )
        shape = weights[key].shape if key in weights else jax.tree.leaves(value)[0].shape

        def one(x: Any) -> Any:
            if is_coded(x):
                scales = x.scales if x.scales is None else _of_scales(own[0], x.scales.shape)
                return Coded(own[0], scales)
            if is_gram(x, shape, value, node.role(name)):
                return gram_sharding(own[0], x.shape) or _replicated(own)
            if len(own) > 1 or x.shape != shape:
                return _replicated(own)
            if own[0] is not of_params[members[0]] and isinstance(own[0], NamedSharding):
                _check_fit(layout.paths[members[0]], shape, own[0])
            return own[0]

        return jax.tree.map(one, value, is_leaf=is_coded)

    def place_all(node: Node) -> Node:
        placed = {
            name: {key: place(node, name, key, value) for key, value in buffers.items()}
            for name, buffers in node.slots.items()
        }
        return node.with_slots(placed).with_counters(
            jax.tree.map(lambda _: of_counters, node.counters)
        )

    return make_state(layout, map_nodes(place_all, root))
