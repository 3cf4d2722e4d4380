"""States in fewer bits."""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base.arrays import is_narrow, is_traced, widen
from .._base.checks import describe
from .._base.coding import Coded, decoded, encode, is_coded
from .._base.rounding import element_noise, noise_key, round_to
from .._base.types import Array, Buffers
from .._declare import own_stage
from .._recipes.recipe import Kind, Recipe, Wrapped
from .._recipes.stage import Scope, Stage
from .._state.layout import SHARE_LIMIT, Layout
from .._state.node import Node, map_nodes
from .counting import increment, new_counter

# Rounding these would change steps by far more than it changes them. SOAP rotates `m` into
# directions where `v` is tiny, and L-BFGS divides by small differences of its slots.
_EXACT = {("soap", "m"), ("lbfgs", None)}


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
        leaf, is_weight = layout.leaf(key), name in ("params", *part.evaluate[:1])
        bits = (weights if leaf.dtype == "bfloat16" else 32) if is_weight else moments
        large = np.prod(leaf.shape) > SHARE_LIMIT and len(layout.members[key]) == 1
        if bits == 32 or not large or getattr(x, "shape", None) != leaf.shape:
            return x
        if x.dtype != jnp.float32 and not is_narrow(x.dtype):
            return x
        place = f"{seed} {layout.members[key]} {part.kind} {name}"
        return _rounded(x, twin, tick, noise_key(place), bits, name == "params")

    def store_slot(part: Node, name: str, key: str, value: Any, twin: Any) -> Any:
        if {(part.kind, name), (part.kind, None)} & _EXACT:
            return value
        one = functools.partial(store, part, name, key)
        # Of named slots, one with several arrays is something else, such as SOAP's bases.
        return one(value, twin) if part.names else jax.tree.map(one, value, twin)

    def store_node(part: Node, twin: Node) -> Node:
        slots = {
            name: {k: store_slot(part, name, k, x, twin.slots[name][k]) for k, x in buffers.items()}
            for name, buffers in part.slots.items()
        }
        return part.replace(slots=slots)

    return map_nodes(store_node, node, twin)


def _opened(node: Node) -> Node:
    def widen_weights(part: Node) -> Node:
        return part.put(None, params=jax.tree.map(widen, part.slots.get("params", {})))

    return map_nodes(widen_weights, decoded(node))


def _disguised(node: Node) -> Node:
    """An equal node, whose moments XLA cannot tell from others.

    New 8-bit moments are needed twice, for the scales and then for the codes, and a GPU would
    keep them in float32 in between. From this node it computes them again instead.
    """

    def disguise(x: Any) -> Any:
        return Coded(x.codes, lax.optimization_barrier(x.scales)) if is_coded(x) else x

    return jax.tree.map(disguise, node, is_leaf=is_coded)


def _types(node: Node) -> Any:
    return jax.tree.structure(node), [jnp.result_type(x) for x in jax.tree.leaves(node)]


def _moments_last(step: Callable[[Array, Node], Node], tick: Array, old: Node) -> Node:
    """`step(tick, old)`, ordered so that a CPU needs no copy of the state.

    There each result has a loop of its own, and an old array that two of them read is copied
    unless the one that replaces it comes last. So the weights are made first, in a branch that
    XLA cannot see through, and the moments then wait for the tick that the branch hands on.
    """

    def uncoded(node: Node) -> Node:
        return jax.tree.map(lambda x: None if is_coded(x) else x, node, is_leaf=is_coded)

    def merged(new: Any, first: Any) -> Any:
        return new if is_coded(new) else first

    first, tick = lax.cond(
        lax.optimization_barrier(np.True_),
        lambda: (uncoded(step(tick, old)), tick),
        lambda: (uncoded(old), tick + 1),
    )
    return jax.tree.map(merged, step(tick, old), first, is_leaf=is_coded)


@own_stage(
    dict(inner=Wrapped(), seed=_whole("a whole number in [0, 2³²)", range(2**32)))
    | dict(moments=_whole("32, 16 or 8", (32, 16, 8)), weights=_whole("32 or 16", (32, 16)))
)
def compact(inner: Recipe, *, moments: int = 16, weights: int = 32, seed: int = 0) -> Stage:
    """Stores the state of `inner` in fewer bits. Arithmetic stays in float32.

    Rounding is unbiased, so small steps add up and averages go on decaying. Leaves of up to
    8,192 elements stay as they are.

    Args:
        moments: bits for each slot that has its parameter's shape: 32, 16 or 8.
        weights: bits for a bfloat16 leaf: 32 keeps the master copy, and 16 drops it.
        seed: chooses the random bits of the rounding.

    >>> opt = minopt.compact(minopt.adamw(1e-3), moments=16, weights=16)
    >>> state = opt.init_fn(jnp.ones(100_000, jnp.bfloat16))
    >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 100_000
    6
    """
    stage, stored = inner.built, functools.partial(_stored, moments, weights, seed)

    def init(scope: Scope, params: Buffers) -> Node:
        tick, wide = new_counter(), stage.init(scope, params)
        node = stored(scope.layout, tick, wide, wide)
        return Node(node, counters={"roundings": tick}, lasting=("roundings",))

    def update(scope: Scope, grads: Buffers, node: Node) -> Node:
        def step(tick: Array, old: Node, twice: bool = False) -> Node:
            wide = stage.update(scope, grads, _opened(old))
            twin = stage.update(scope, grads, _opened(_disguised(old))) if twice else wide
            new = stored(scope.layout, tick, wide, twin)
            if _types(new) != _types(old):
                raise TypeError("compact was given a state of other widths: use carry_over")
            return new

        tick, old = increment(node.counters["roundings"]), node.inner
        coded = any(map(is_coded, jax.tree.leaves(old, is_leaf=is_coded)))
        # The moments are computed twice, which is cheap only if the rule is elementwise.
        if coded and is_traced(tick) and all(stage.tags(scope.abstract_params())):
            traced = jax.jit(step)
            ordered = functools.partial(_moments_last, traced)
            # A wrapper inside may branch, and a second branch would be a second wait.
            twice = moments == 8 and not inner.inner
            other = functools.partial(step, twice=True) if twice else traced
            new = lax.platform_dependent(tick, old, cpu=ordered, tpu=traced, default=other)
        else:
            new = step(tick, old)
        return node.put(new, roundings=tick)

    def params(scope: Scope, node: Node) -> Buffers:
        return stage.params(scope, _opened(node.inner))

    return Stage(init, update, params, stage.tags, stage.needs_gradients)
