"""Where a state's arrays go on a mesh."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._base.checks import describe
from .._base.coding import Coded, is_coded
from .._base.paths import leaves_like
from .._state.node import Node, map_nodes, read_params
from .._state.state import OptimizerState, make_state, open_state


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


def state_shardings(state: OptimizerState, param_shardings: Any) -> OptimizerState:
    """A sharding for each array of `state`, as `jit` takes for `out_shardings`.

    A slot with its parameter's shape is sharded as that parameter is. Shared buffers,
    counters and other slots are replicated. `state` may come from `jax.eval_shape`.
    `param_shardings` is a tree, or a tree prefix, of `NamedSharding`s or `PartitionSpec`s.

    >>> state = minopt.adam(0.1).init_fn(jnp.ones((8, 4)))
    >>> [tuple(spec) for spec in jax.tree.leaves(minopt.state_shardings(state, jax.P("d")))]
    [('d',), ('d',), ('d',)]
    """
    layout, root = open_state(state)
    skeleton = layout.tree_def.unflatten(range(len(layout.leaves)))
    try:
        spread = jax.tree.broadcast(param_shardings, skeleton)
    except ValueError as error:
        raise ValueError(f"param_shardings does not fit the parameters: {error}") from None
    shardings = leaves_like(layout.tree_def, spread, "param_shardings")
    for path, sharding in zip(layout.paths, shardings, strict=True):
        if not isinstance(sharding, jax.sharding.Sharding | PartitionSpec):
            raise TypeError(f"expected a sharding for {path}, got {describe(sharding)}")
    first = next(iter(shardings or jax.tree.leaves(param_shardings)), None)
    whole: Any = PartitionSpec() if isinstance(first, PartitionSpec) else first
    if isinstance(first, NamedSharding):
        whole = NamedSharding(first.mesh, PartitionSpec())
    weights = read_params(root)

    def place(key: str, value: Any) -> Any:
        n, *others = layout.members[key]
        shape = weights[key].shape if key in weights else jax.tree.leaves(value)[0].shape

        def one(x: Any) -> Any:
            if is_coded(x):
                scales = x.scales if x.scales is None else _of_scales(shardings[n], x.scales.shape)
                return Coded(shardings[n], scales)
            return whole if others or x.shape != shape else shardings[n]

        return jax.tree.map(one, value, is_leaf=is_coded)

    def place_all(node: Node) -> Node:
        slots = {name: {k: place(k, v) for k, v in b.items()} for name, b in node.slots.items()}
        return node.put(None, **slots, **jax.tree.map(lambda _: whole, node.counters))

    return make_state(layout, map_nodes(place_all, root))
