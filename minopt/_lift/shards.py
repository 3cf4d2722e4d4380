"""Inside `shard_map`, refuses an update that would combine the elements of only one shard.

An array's type there says along which mesh axes it differs between devices, but not which of its
own axes is split.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from .._base import workarounds
from .._base.jaxprs import equations, mixes_elements
from .._base.paths import leaf_name
from .._base.types import Buffers
from .._recipes.recipe import Recipe
from .._recipes.stage import StageContext
from .._state.node import Node

_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "reduce_scatter")


def shard_axes(weights: Buffers) -> dict[str, frozenset[Any]]:
    """Returns, inside `shard_map`, the mesh axes along which each buffer of weights differs."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return {}
    return {key: workarounds.varying_axes(x) for key, x in weights.items()}


def replica_axes(template: Recipe) -> frozenset[Any]:
    """Returns the axes along which the wrappers in a nest say that devices hold replicas."""
    return frozenset(template.replica_axes).union(*map(replica_axes, template.inner.values()))


def inside(template: Recipe, context: StageContext) -> StageContext:
    """Returns the context within a wrapper, where an axis that it averages over splits nothing."""
    axes = template.replica_axes
    return context._replace(shard_axes={k: x - axes for k, x in context.shard_axes.items()})


def refuse_mixing(
    node: Node, context: StageContext, keys: Iterable[str], update: Callable[[], Any]
) -> None:
    """Raises if `update` reduces, sorts or contracts a shard of these buffers on its own.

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
    steps = list(equations(jax.make_jaxpr(update)()))
    if any(step.primitive.name.startswith(_COLLECTIVES) for step in steps):
        return
    for step in steps:
        shards = [x.aval for x in step.invars if workarounds.varying_axes(x.aval) & axes]
        if any(mixes_elements(step, shard.size) for shard in shards):
            name = leaf_name(context.layout.paths[context.layout.leaf_indices[min(sharded)][0]])
            raise TypeError(
                f"inside shard_map, {node.maker_name} would see only one shard of {name}, which is "
                f"split along {min(axes, key=str)!r}: call opt_update outside shard_map. If each "
                "device is meant to have a separate model, pass check_vma=False to shard_map"
            )
