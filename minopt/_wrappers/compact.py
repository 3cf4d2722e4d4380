"""States in fewer bits."""

import functools
import warnings
from collections.abc import Callable, Container
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base import workarounds
from .._base.arrays import is_narrow, is_traced, widen
from .._base.checks import describe
from .._base.coding import Coded, decode_tree, encode, is_coded
from .._base.rounding import element_noise, noise_key, round_to
from .._base.types import Array, Buffers
from .._lift.makers import OneTriple, stage_maker
from .._recipes.recipe import Kind
from .._recipes.stage import Stage, StageContext
from .._state.layout import SHARE_LIMIT, Layout
from .._state.node import Node, map_nodes
from .._state.roles import Roles
from ..kit.ops import increment


def _whole(expected: str, allowed: Container[int]) -> Kind:
    def check(**argument: Any) -> int:
        [(name, value)] = argument.items()
        if type(value) not in (int, float) or value % 1 or int(value) not in allowed:
            raise ValueError(f"{name} must be {expected}, got {describe(value)}")
        return int(value)

    return Kind(check=check)


@functools.partial(jax.jit, static_argnums=(4, 5))  # Traced once for each shape.
def _rounded(x: Array, twin: Array, tick: Array, key: Array, bits: int, is_params: bool) -> Any:
    noise = element_noise(x.shape, tick, key, even=bits == 8)
    return round_to(x, jnp.bfloat16, noise) if is_params else encode(x, bits, noise, twin)


def _stored(
    moments: int, weights: int, seed: int, layout: Layout, tick: Array, node: Node, twin: Node
) -> Node:
    """A nest of decoded nodes, with each large array in the bits that are due to it.

    `twin` has the same values, and gives the scales.
    """

    def store(part: Node, name: str, key: str, x: Any, twin: Any) -> Any:
        leaf, is_weight = layout.leaf(key), name == "params" or part.role(name) == "point"
        bits = (weights if leaf.dtype == "bfloat16" else 32) if is_weight else moments
        large = np.prod(leaf.shape) > SHARE_LIMIT and len(layout.leaf_indices[key]) == 1
        if bits == 32 or not large or getattr(x, "shape", None) != leaf.shape:
            return x
        if x.dtype != jnp.float32 and not is_narrow(x.dtype):
            return x
        place = f"{seed} {layout.leaf_indices[key]} {part.maker_name} {name}"
        return _rounded(x, twin, tick, noise_key(place), bits, name == "params")

    def store_slot(part: Node, name: str, key: str, value: Any, twin: Any) -> Any:
        if part.role(name) == "exact":
            return value
        one = functools.partial(store, part, name, key)
        # A rule's slot with several arrays is no moment, unless its role says so.
        return (
            one(value, twin)
            if part.slot_order and not part.role(name)
            else jax.tree.map(one, value, twin)
        )

    def store_node(part: Node, twin: Node) -> Node:
        slots = {
            name: {k: store_slot(part, name, k, x, twin.slots[name][k]) for k, x in buffers.items()}
            for name, buffers in part.slots.items()
        }
        return part.replace(slots=slots)

    return map_nodes(store_node, node, twin)


def _opened(node: Node) -> Node:
    def widen_weights(part: Node) -> Node:
        return part.with_slots({"params": jax.tree.map(widen, part.slots.get("params", {}))})

    return map_nodes(widen_weights, decode_tree(node))


def _disguised(node: Node) -> Node:
    """An equal node, whose moments XLA cannot tell from others.

    New 8-bit moments are needed twice, for the scales and then for the codes, and a GPU would
    keep them in float32 in between. From this node it computes them again instead.
    """

    def disguise(x: Any) -> Any:
        return Coded(x.codes, workarounds.recompute_from(x.scales)) if is_coded(x) else x

    return jax.tree.map(disguise, node, is_leaf=is_coded)


def _types(node: Node) -> Any:
    return jax.tree.structure(node), [jnp.result_type(x) for x in jax.tree.leaves(node)]


def _moments_last(step: Callable[[Array, Node], Node], tick: Array, old: Node) -> Node:
    """`step(tick, old)`, ordered so that a CPU needs no copy of the state.

    The new weights read the old moments, so they are computed first. The moments then wait for
    them, by way of the tick.
    """

    def uncoded(node: Node) -> Node:
        return jax.tree.map(lambda x: None if is_coded(x) else x, node, is_leaf=is_coded)

    def merged(new: Any, first: Any) -> Any:
        return new if is_coded(new) else first

    first, later_tick = workarounds.compute_first(
        lambda: uncoded(step(tick, old)), uncoded(old), tick
    )
    return jax.tree.map(merged, step(later_tick, old), first, is_leaf=is_coded)


def _warn_of_chance(stage: Stage, context: StageContext, params: Buffers, node: Node) -> None:
    """A slot with no role is rounded if it has its weights' shape, as a square's Gram matrix has.

    With axes of different lengths, such a slot has another shape.
    """
    squares = {key for key, x in params.items() if len(set(x.shape)) < x.ndim}
    suspects = [
        (n, name, key)
        for n, part in enumerate(node.walk())
        for name, buffers in part.slots.items()
        for key in squares & buffers.keys()
        if not part.role(name) and any(map(is_coded, jax.tree.leaves(buffers[key], is_coded)))
    ]
    if not suspects:
        return
    layout = context.layout
    longer = {
        key: jax.ShapeDtypeStruct(_apart(x.shape) if key in squares else x.shape, x.dtype)
        for key, x in params.items()
    }
    pairs = zip(layout.paths, layout.leaves, strict=True)
    leaves = [x._replace(shape=longer[path].shape) if path in squares else x for path, x in pairs]
    try:
        probe = functools.partial(
            stage.init, context._replace(layout=Layout(layout.tree_def, leaves))
        )
        parts = list(jax.eval_shape(probe, longer).walk())
    except (TypeError, ValueError):  # An argument, such as a per_leaf array, fits only this shape.
        return
    for n, name, key in suspects:
        if any(
            x.shape != longer[key].shape for x in jax.tree.leaves(parts[n].slots[name].get(key))
        ):
            warnings.warn(
                f"compact rounds the slot {name!r} of {parts[n].maker_name}, which has the shape of "
                f'{key} only by chance: give it the role "exact"',
                stacklevel=1,
            )


def _apart(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size + axis for axis, size in enumerate(shape))


@stage_maker(roles=Roles(lasting=("roundings",)))
def compact(
    inner: OneTriple,
    *,
    moments: Annotated[int, _whole("32, 16 or 8", (32, 16, 8))] = 16,
    weights: Annotated[int, _whole("32 or 16", (32, 16))] = 32,
    seed: Annotated[int, _whole("a whole number in [0, 2³²)", range(2**32))] = 0,
) -> Stage:
    """Stores the state of `inner` in fewer bits. Arithmetic stays in float32.

    Rounding is unbiased, so small steps add up and averages go on decaying. Leaves of up to
    8,192 elements stay as they are.

    Args:
        moments: bits for each slot that has its parameter's shape, and is no point and not
            exact: 32, 16 or 8.
        weights: bits for a bfloat16 leaf: 32 keeps the master copy, and 16 drops it.
        seed: chooses the random bits of the rounding.

    >>> opt = minopt.compact(minopt.adamw(1e-3), moments=16, weights=16)
    >>> state = opt.init_fn(jnp.ones(100_000, jnp.bfloat16))
    >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 100_000
    6
    """
    stage, stored = inner.built, functools.partial(_stored, moments, weights, seed)

    def init(context: StageContext, params: Buffers) -> Node:
        tick, wide = jnp.int32(0), stage.init(context, params)
        node = stored(context.layout, tick, wide, wide)
        if context.step is None:  # Else this is a reset.
            _warn_of_chance(stage, context, params, node)
        return Node(node, counters={"roundings": tick})

    def update(context: StageContext, grads: Buffers, node: Node) -> Node:
        def step(tick: Array, old: Node, twice: bool = False) -> Node:
            wide = stage.update(context, grads, _opened(old))
            twin = stage.update(context, grads, _opened(_disguised(old))) if twice else wide
            new = stored(context.layout, tick, wide, twin)
            if _types(new) != _types(old):
                raise TypeError("compact was given a state of other widths: use carry_over")
            return new

        tick, old = increment(node.counters["roundings"]), node.inner
        coded = any(map(is_coded, jax.tree.leaves(old, is_leaf=is_coded)))
        # The moments are computed twice, which is cheap only if the rule is elementwise.
        if coded and is_traced(tick) and all(stage.sharing_tags(context.abstract_params())):
            traced = jax.jit(step)
            ordered = functools.partial(_moments_last, traced)
            # A wrapper inside may branch, and a second branch would be a second wait.
            twice = moments == 8 and not inner.inner
            other = functools.partial(step, twice=True) if twice else traced
            new = lax.platform_dependent(tick, old, cpu=ordered, tpu=traced, default=other)
        else:
            new = step(tick, old)
        return node.replace(inner=new, counters={"roundings": tick})

    def params(context: StageContext, node: Node) -> Buffers:
        return stage.params(context, _opened(node.inner))

    return Stage(init, update, params, stage.sharing_tags, stage.needs_gradients)
