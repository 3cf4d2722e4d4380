"""The wrapper that stores a state in fewer bits."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arguments.recipe import Kind, Recipe
from .._numerics import workarounds
from .._numerics.arrays import is_narrow, is_traced, widen
from .._numerics.checks import as_count, as_seed
from .._numerics.coding import Coded, decode_tree, encode, is_coded
from .._numerics.rounding import element_noise, noise_key, noise_seed, round_to
from .._numerics.types import Array, Buffers
from .._stages.array_rule import ArrayRule
from .._stages.context import StageContext
from .._stages.optax_states import refuse_rounding_of_optax
from .._stages.stage import Stage
from .._state.layout import SHARE_LIMIT, Layout
from .._state.node import Node, map_buffers, map_nodes
from .._state.roles import ROUNDINGS, VERDICT, Roles
from .._triple.decorators import OneTriple, stage_maker
from ..kit.ops import increment


def _bits_kind(*allowed: int) -> Kind:
    """Returns the kind of an argument that must be one of these numbers of bits."""

    def check(**argument: Any) -> int:
        if (bits := as_count(**argument)) not in allowed:
            raise ValueError(f"{min(argument)} must be one of {allowed}, got {bits}")
        return bits

    return Kind(check=check)


def _as_fixed_seed(**argument: Any) -> int:
    """Returns the seed as an `int`. A tracer is refused, since the seed is hashed while tracing."""
    return int(as_seed(**argument))


@functools.partial(jax.jit, static_argnums=(4, 5))  # Traced once for each shape.
def _round_stochastically(
    x: Array, for_scales: Array, seed: list[Array], key: Array, bits: int, is_params: bool
) -> Any:
    """Returns `x` in fewer bits, without bias: in bfloat16 if `is_params`, else as a `Coded`.

    The noise is drawn from the step's `seed` and the array's `key`. An 8-bit code takes
    its scales from `for_scales`, which has the same values as `x`.
    """
    noise = element_noise(x.shape, seed, key)
    return round_to(x, jnp.bfloat16, noise) if is_params else encode(x, bits, noise, for_scales)


def _compress(template: Recipe, layout: Layout, count: Array, root: Node, for_scales: Node) -> Node:
    """Returns a tree of decoded nodes with its large arrays rounded to fewer bits.

    Large means a leaf of more than `SHARE_LIMIT` elements, in a buffer of its own. The weights and
    points of bfloat16 leaves get the template's `weights` bits. Another slot that has its
    parameter's shape gets `moments` bits, unless its role is "exact", or it is a rule's slot with
    several arrays and no role. `for_scales` has the same values as `root`, perhaps computed
    separately, and gives the scales of 8-bit codes.
    """
    moment_bits, weight_bits, seed = (template.arguments[x] for x in ("moments", "weights", "seed"))
    seeds = {bits: noise_seed(count, even=bits == 8) for bits in (8, 16)}

    def compress_array(node: Node, name: str, key: str, x: Any, for_scales: Any) -> Any:
        leaf = layout.first_leaf(key)
        is_weight = name == "params" or node.role(name) == "point"
        bits = (weight_bits if leaf.dtype == "bfloat16" else 32) if is_weight else moment_bits
        is_large = np.prod(leaf.shape) > SHARE_LIMIT and len(layout.leaf_indices[key]) == 1
        if bits == 32 or not is_large or getattr(x, "shape", None) != leaf.shape:
            return x
        if x.dtype != jnp.float32 and not is_narrow(x.dtype):
            return x
        noise = noise_key(f"{seed} {layout.leaf_indices[key]} {node.maker_name} {name}")
        return _round_stochastically(x, for_scales, seeds[bits], noise, bits, name == "params")

    def compress_slot(node: Node, name: str, key: str, value: Any, for_scales: Any) -> Any:
        if node.role(name) == "exact":
            return value
        compress = functools.partial(compress_array, node, name, key)
        # A rule's slot with several arrays is no moment, unless its role says so.
        if node.slot_order and not node.role(name):
            return compress(value, for_scales)
        return jax.tree.map(compress, value, for_scales)

    return map_buffers(compress_slot, root, for_scales)


def _decompress(root: Node) -> Node:
    """Returns a tree of nodes with every `Coded` decoded, and the weights in float32 at least."""

    def widen_weights(node: Node) -> Node:
        return node.with_slots({"params": jax.tree.map(widen, node.slots.get("params", {}))})

    return map_nodes(widen_weights, decode_tree(root))


def _force_recomputation(node: Node) -> Node:
    """Returns an equal node, but XLA cannot merge what is computed from its 8-bit moments.

    New 8-bit moments are needed twice, for the scales and then for the codes, and a GPU would keep
    them in float32 in between. If the scales come from an update of this node, it computes the
    moments a second time instead.
    """

    def hide_scales(x: Any) -> Any:
        return Coded(x.codes, workarounds.recompute_from(x.scales)) if is_coded(x) else x

    return jax.tree.map(hide_scales, node, is_leaf=is_coded)


def _structure_and_dtypes(node: Node) -> Any:
    """Returns a node's pytree structure and its leaves' dtypes, which show its storage widths."""
    return jax.tree.structure(node), [jnp.result_type(x) for x in jax.tree.leaves(node)]


def _update_weights_before_moments(
    step: Callable[[Array, Node], Node], count: Array, old: Node
) -> Node:
    """Returns `step(count, old)`, computed in an order that spares a CPU a copy of the state.

    The new weights read the old moments, so the moments can be overwritten in place only
    afterwards. So `step` is called twice. The first call gives all that is not `Coded`. The second
    gives the coded moments, and must wait because its `count` is a result of the first.
    """

    def without_coded(node: Node) -> Node:
        return jax.tree.map(lambda x: None if is_coded(x) else x, node, is_leaf=is_coded)

    def merge(new: Any, weights: Any) -> Any:
        return new if is_coded(new) else weights

    weights, delayed_count = workarounds.compute_first(
        lambda: without_coded(step(count, old)), without_coded(old), count
    )
    return jax.tree.map(merge, step(delayed_count, old), weights, is_leaf=is_coded)


def _require_roles_of_square_slots(template: Recipe, root: Node) -> None:
    """Refuses a rounded slot with no role if it may be a Gram matrix, whose shape it then has."""
    rules = [part.built for part in template.walk() if isinstance(part.built, ArrayRule)]
    suspects = {rule.template.maker.name for rule in rules if rule.elementwise is not True}
    for rule in (node for node in root.walk() if node.maker_name in suspects):
        for name in (name for name in rule.slots if not rule.role(name)):
            coded = filter(is_coded, jax.tree.leaves(rule.slots[name], is_coded))
            if any(len(set(x.codes.shape)) < x.codes.ndim for x in coded):
                raise TypeError(
                    f"compact cannot tell whether the slot {name!r} of {rule.maker_name} may be "
                    "rounded, since it is square. Name the rule's slots, and give that one the "
                    'role "moment", or "exact" if it is no statistic of each weight'
                )


def _passes_on_or_skips(node: Node) -> bool:
    """Returns whether this wrapper keeps no slots, and either runs its inner update or skips it.

    `guarded` is one. Such a wrapper can work on a rounded state, if it can find the weights in it.
    """
    if node.slots or any(part.is_opaque for part in node.walk()):
        return False
    return node.roles.sparse and bool(node.counters_with(VERDICT))


class _Compact(Stage):
    """Decodes the inner node before each update, and rounds it again afterwards."""

    def start(self, context: StageContext, params: Buffers) -> Node:
        count, wide = jnp.int32(0), self.inner.init(context, params)
        rounded = _compress(self.template, context.layout, count, wide, wide)
        return Node(rounded, counters={"roundings": count})

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        _require_roles_of_square_slots(self.template, node.inner)
        refuse_rounding_of_optax(self.template, context, node)
        count = increment(node.counters["roundings"])
        new = self._update_rounded(count, self.inner, context, grads, node.inner)
        return node.replace(inner=new, counters={"roundings": count})

    def _update_rounded(
        self, count: Array, stage: Stage, context: StageContext, grads: Buffers, old: Node
    ) -> Node:
        """Returns a stage's node after an update, which begins and ends in fewer bits."""
        # Rounding inside such a wrapper's branch keeps wide arrays from crossing that.
        if _passes_on_or_skips(old):
            update_inner = functools.partial(self._update_rounded, count)
            return stage.update(context._replace(update_inner=update_inner), grads, old)
        context = context._replace(update_inner=None)

        def run(count: Array, old: Node, run_twice: bool = False) -> Node:
            """Decompresses `old`, runs the inner update, and returns the result compressed."""
            wide = stage.update(context, grads, _decompress(old))
            for_scales = wide
            if run_twice:
                for_scales = stage.update(context, grads, _decompress(_force_recomputation(old)))
            new = _compress(self.template, context.layout, count, wide, for_scales)
            if _structure_and_dtypes(new) != _structure_and_dtypes(old):
                raise TypeError("compact was given a state of other widths: use carry_over")
            return new

        has_coded = any(map(is_coded, jax.tree.leaves(old, is_leaf=is_coded)))
        # The moments are computed twice, which is cheap only if the rule is elementwise.
        if has_coded and is_traced(count) and all(stage.sharing_tags(context)):
            jitted = jax.jit(run)
            on_cpu = functools.partial(_update_weights_before_moments, jitted)
            # A wrapper inside may branch, and on a GPU the host would wait for each copy of that
            # branch. So only a rule without wrappers is run twice.
            run_twice = self.template.arguments["moments"] == 8 and not old.children
            on_gpu = functools.partial(run, run_twice=True) if run_twice else jitted
            return lax.platform_dependent(count, old, cpu=on_cpu, tpu=jitted, default=on_gpu)
        return run(count, old)

    def weights(self, context: StageContext, node: Node) -> Buffers:
        return self.inner.params(context, _decompress(node.inner))


@stage_maker(_Compact, roles=Roles({"roundings": ROUNDINGS}, lasting=("roundings",)))
def compact(
    inner: OneTriple,
    *,
    moments: Annotated[int, _bits_kind(32, 16, 8)] = 16,
    weights: Annotated[int, _bits_kind(32, 16)] = 32,
    seed: Annotated[int, Kind(check=_as_fixed_seed)] = 0,
) -> None:
    """Stores the state of `inner` in fewer bits. Arithmetic stays in float32.

    Rounding is unbiased, so small steps add up and averages go on decaying. Leaves of up to
    8,192 elements stay as they are.

    Args:
        moments: 32, 16 or 8 bits for each slot that has its parameter's shape. Slots that hold
            weights, and those that a rule lists as `exact`, keep all their bits.
        weights: bits for a bfloat16 leaf: 32 keeps the master copy, and 16 drops it.
        seed: chooses the random bits of the rounding.

    >>> opt = minopt.compact(minopt.adamw(1e-3), moments=16, weights=16)
    >>> state = opt.init_fn(jnp.ones(100_000, jnp.bfloat16))
    >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 100_000
    6
    """
