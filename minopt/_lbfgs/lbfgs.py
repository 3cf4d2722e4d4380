"""L-BFGS (Liu and Nocedal, 1989) on a tree of arrays, each in float32 at least.

The rows of S are recent steps, and those of Y the changes of the gradient over them. R holds
`sᵢ·yⱼ` where step i is no newer than step j, and D is its diagonal. With these, each loop of
the usual two-loop recursion is two matrix-vector products (Byrd, Nocedal and Schnabel, 1994):

    u = R⁻¹ S g,    q = γ (g - Yᵀ u),    direction = -(q + Sᵀ R⁻ᵀ (D u - Y q))
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._arguments.recipe import Kind, Recipe
from .._numerics.arrays import is_explicitly_sharded, is_inexact
from .._numerics.checks import check_callable, describe, is_real
from .._numerics.norms import l2_norm
from .._numerics.types import Array, Buffers, Params, Step
from .._numerics.when import when
from .._stages.context import StageContext
from .._stages.tree_rules import TreeRule
from .._state.layout import Layout
from .._state.node import Node
from .._state.roles import Roles
from .._triple.decorators import stage_maker
from ..kit import Count, first_slot
from .line_search import MAX_TRIALS, Point, ValueAndGrad, dot, search

# After this many evaluations in a row that lower neither the loss nor the gradient, searches give
# way to probes, which only measure the curvature. After `PROBES` more, the run has stalled.
PATIENCE = 15
PROBES = 10


class LbfgsState(NamedTuple):
    """The state of L-BFGS. The first five fields are its slots, and the rest are its counters."""

    params: Params
    point: Params  # Where `loss` and `grads` were taken, if `evaluated`.
    grads: Params
    s: Params  # S and Y are ring buffers, with a leading axis of length `history`.
    y: Params
    loss: Array
    steepest: Array  # The largest modulus in `grads`.
    inverse: Array  # R⁻¹. A row of the rings that is not in use has zeros here.
    curvatures: Array  # D.
    slopes: Array  # S g.
    scale: Array  # γ.
    pairs: Array  # How many pairs (s, y) have been stored since the history was cleared.
    records: Array  # The lowest `loss` and `steepest` so far.
    idle: Array  # The evaluations since either record clearly fell.
    steps: Array
    evaluations: Array
    evaluated: Array
    stalled: Array  # Nothing more can be gained from this point.


_SLOTS, _COUNTERS = LbfgsState._fields[:5], LbfgsState._fields[5:]


def start(params: Params, history: int) -> LbfgsState:
    """Returns a state at `params`, with an empty history and nothing evaluated yet.

    Its real scalars are float64 if any weight has that precision, and otherwise float32.
    """
    has_float64 = any(jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(params))
    dtype = jnp.float64 if has_float64 else jnp.float32

    def empty_ring(x: Array) -> Array:
        return jnp.broadcast_to(jnp.zeros_like(x), (history, *x.shape))

    trees = {name: jax.tree.map(jnp.zeros_like, params) for name in ("point", "grads")}
    rings = {name: jax.tree.map(empty_ring, params) for name in ("s", "y")}
    shapes = {"loss": (), "steepest": (), "scale": (), "records": (2,)}
    shapes |= {"inverse": (history, history), "curvatures": (history,), "slopes": (history,)}
    reals = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
    counts = {name: jnp.int32(0) for name in ("pairs", "idle", "steps", "evaluations")}
    flags = {name: jnp.bool_(False) for name in ("evaluated", "stalled")}
    return LbfgsState(params, **trees, **rings, **reals, **counts, **flags)


def _contract(a: Array, b: Array, axes: int = 1) -> Array:
    """Returns `tensordot(a, b, axes)` at full precision, even on an accelerator."""
    return jnp.tensordot(a, b, axes, precision=lax.Precision.HIGHEST)


def _dot_rows(ring: Params, tree: Params, like: Array) -> Array:
    """Returns the real inner product of each row of the history `ring` with `tree`, such as S g.

    The result has the shape and dtype of `like`.
    """
    total = jnp.zeros_like(like)
    for rows, x in zip(jax.tree.leaves(ring), jax.tree.leaves(tree), strict=True):
        if is_explicitly_sharded(x):
            # A matrix product refuses to sum over an explicit mesh's shards.
            products = jnp.sum(rows * x.conj()[None], range(1, rows.ndim))
        else:
            products = _contract(rows, x.conj(), x.ndim)
        total += products.real.astype(like.dtype)
    return total


def _subtract_rows(scale: Array, tree: Params, weights: Array, ring: Params) -> Params:
    """Returns `scale * tree`, minus the sum of the rows of the history `ring` times `weights`."""

    def for_leaf(x: Array, rows: Array) -> Array:
        return scale.astype(x.dtype) * x - _contract(weights.astype(x.dtype), rows)

    return jax.tree.map(for_leaf, tree, ring)


def _max_abs(tree: Params, dtype: Any) -> Array:
    """Returns the largest modulus of any element of `tree`, or 0 if it has none.

    A NaN counts as infinite, since XLA's `max` may skip it in a long array.
    """
    moduli = [jnp.where(jnp.isnan(x), jnp.inf, abs(x)) for x in jax.tree.leaves(tree)]
    return jnp.array([0, *(x.max(initial=0).astype(dtype) for x in moduli)], dtype).max()


def _search_direction(state: LbfgsState) -> Params:
    """Returns the quasi-Newton direction, by the formula at the top of this module."""
    u = _contract(state.inverse, state.slopes)
    q = _subtract_rows(state.scale, state.grads, state.scale * u, state.y)
    v = _contract(state.curvatures * u - _dot_rows(state.y, q, u), state.inverse)
    return _subtract_rows(jnp.array(-1), q, v, state.s)


def _add_to_history(state: LbfgsState, new: Point, predicate: Array) -> LbfgsState:
    """Returns `state` with the step to `new` stored in place of the oldest pair (s, y).

    The pair is stored only if `predicate` holds and the loss curves upwards along the step. In any
    case, S g is computed for the gradient at `new`, and γ is brought up to date.
    """
    dtype, row = state.loss.dtype, state.pairs.astype(jnp.uint32) % len(state.slopes)
    s = jax.tree.map(jnp.subtract, new.params, state.point)
    y = jax.tree.map(jnp.subtract, new.grads, state.grads)
    curvature = dot(s, y, dtype)
    # Only a step along which the loss curves upwards keeps the next direction downhill.
    is_stored = predicate & (curvature > 0) & jnp.isfinite(curvature + 1 / curvature)

    def store(rings: Params) -> Params:
        write = partial(lax.dynamic_update_index_in_dim, index=row, axis=0)
        return jax.tree.map(write, rings, (s, y))

    # Outside a branch, XLA would repeat the write for the product below, on a copy of the ring.
    ring_s, ring_y = when(is_stored, store, (state.s, state.y))
    slopes = _dot_rows(ring_s, new.grads, state.slopes)
    # R loses its oldest row and column and gains the column S y, and so does its inverse.
    is_new_row = is_stored & (jnp.arange(len(slopes), dtype=row.dtype) == row)
    kept = jnp.where(is_new_row[:, None] | is_new_row[None, :], 0, state.inverse)
    column = jnp.where(is_new_row, 1, -_contract(kept, slopes - state.slopes)) / curvature
    # γ is s·y / y·y. Without a history, it gives the first trial a length of 1.
    y_or_grads = jax.tree.map(lambda a, b: jnp.where(is_stored, a, b), y, new.grads)
    norm = l2_norm(y_or_grads).astype(dtype)
    fallback_scale = jnp.where(state.pairs == 0, 1 / norm, state.scale)
    return state._replace(
        s=ring_s,
        y=ring_y,
        slopes=slopes,
        inverse=jnp.where(is_new_row[None, :], column[:, None], kept),
        curvatures=jnp.where(is_new_row, curvature, state.curvatures),
        scale=jnp.where(is_stored, curvature / norm / norm, fallback_scale),
        pairs=state.pairs + is_stored.astype(jnp.int32),
    )


def _clear_history(state: LbfgsState, predicate: Array) -> LbfgsState:
    """Returns `state` with an empty history if `predicate` holds, and otherwise unchanged.

    Zeroing R⁻¹ is enough to make the rows of S and Y count for nothing.
    """
    pairs, inverse = (jnp.where(predicate, 0, x) for x in (state.pairs, state.inverse))
    return state._replace(pairs=pairs, inverse=inverse)


def _recompute_slopes_and_scale(state: LbfgsState, predicate: Array) -> LbfgsState:
    """Returns `state` with S g and γ computed from its own gradient, if `predicate` holds.

    That is needed after a search that failed, and before a probe. γ is chosen so that a step
    straight downhill has a length of 1, or the length of a probe.
    """

    def recompute(old: tuple[Array, Array]) -> tuple[Array, Array]:
        # A probe is long enough that its pair does not just measure rounding.
        probe_length = 1000 * jnp.finfo(state.loss.dtype).eps * l2_norm(state.point)
        length = jnp.where(state.idle >= PATIENCE, probe_length, 1)
        return _dot_rows(state.s, state.grads, state.slopes), length / l2_norm(state.grads)

    slopes, scale = when(predicate, recompute, (state.slopes, state.scale))
    return state._replace(slopes=slopes, scale=scale)


def _trees_equal(a: Any, b: Any) -> Array:
    """Returns a boolean array that says whether two pytrees are equal. A NaN equals a NaN."""
    same = jax.tree.map(partial(jnp.array_equal, equal_nan=True), a, b)
    return jnp.array(jax.tree.leaves(same), bool).all()


def _advance(value_and_grad: ValueAndGrad, state: LbfgsState) -> LbfgsState:
    """Returns the state after one iteration, which is usually one line search.

    If the point has not been evaluated yet, or the run has stalled, it only evaluates the loss
    there.

    In a narrow valley, steps can shrink until rounding spoils them, while longer ones along the
    valley would still gain. So before the run stalls, it builds a new history from *probes*: single
    trials, which are added to the history even if the weights do not move there.
    """
    evaluate_only = ~state.evaluated | state.stalled
    out_of_patience = state.stalled | (state.idle >= PATIENCE)
    probing = out_of_patience & ~evaluate_only
    old = Point(state.point, state.loss, state.grads)
    direction = _search_direction(state)
    last_trial, succeeded, trials = search(value_and_grad, old, direction, evaluate_only, probing)
    new = jax.tree.map(partial(jnp.where, succeeded), last_trial, old)
    moved = succeeded & ~evaluate_only

    steepest = _max_abs(new.grads, new.loss.dtype)
    levels = jnp.stack([new.loss, steepest])
    # Near the limit of precision, searches keep succeeding without gaining anything. So to count
    # as progress, the loss must fall by a few rounding errors, or the gradient by a tenth.
    margins = jnp.array([4 * jnp.finfo(levels.dtype).eps, 0.1], levels.dtype)
    improved = evaluate_only | (levels < state.records - margins * abs(state.records))
    idle = jnp.where(improved.any(), 0, state.idle + trials)

    # A failure clears the history, so that the next search goes straight downhill. That is no
    # use if this search already did, or if it was cut short by rounding.
    failed = ~probing & ~succeeded
    ended_by_rounding = (trials > 0) & (trials < MAX_TRIALS)
    stuck = (failed & ((state.pairs == 0) | ended_by_rounding)) | (~probing & (idle >= PATIENCE))
    after = _clear_history(state, out_of_patience & evaluate_only)
    after = _add_to_history(after, last_trial, moved | probing)
    after = after._replace(
        point=new.params,
        grads=new.grads,
        loss=new.loss,
        steepest=steepest,
        records=jnp.where(improved, levels, state.records),
        idle=jnp.where(stuck, PATIENCE, idle),
        steps=state.steps + moved.astype(jnp.int32),
        evaluations=state.evaluations + trials,
        evaluated=jnp.bool_(True),
    )

    # A probe that added nothing to the history would only be repeated.
    exhausted = (after.pairs == state.pairs) | (idle >= PATIENCE + PROBES)
    after = after._replace(stalled=probing & exhausted)
    after = _clear_history(after, failed | stuck)
    after = _recompute_slopes_and_scale(after, ~succeeded | (after.idle >= PATIENCE))

    # A stalled run keeps all its counters if the loss and the gradient's size are what they were.
    was_stalled = state.evaluated & state.stalled
    still_stalled = was_stalled & _trees_equal(levels, jnp.stack([old.loss, state.steepest]))
    counters = {
        name: jnp.where(still_stalled, getattr(state, name), getattr(after, name))
        for name in _COUNTERS
    }
    return after._replace(**counters)


def iterate_until(
    value_and_grad: ValueAndGrad, state: LbfgsState, finished: Callable[[LbfgsState], Array]
) -> LbfgsState:
    """Returns the state after iterating until `finished(state)`, or until the run stalls.

    The loss and gradient that come with `state` may be another function's, as after `carry_over`.
    So a stall ends the loop only once `value_and_grad` has been evaluated at the current point.
    """

    def should_continue(carry: tuple[LbfgsState, Array]) -> Array:
        state, saw_this_loss = carry
        return ~(state.evaluated & ((state.stalled & saw_this_loss) | finished(state)))

    def body(carry: tuple[LbfgsState, Array]) -> tuple[LbfgsState, Array]:
        old, saw_this_loss = carry
        new = _advance(value_and_grad, old)
        return new, saw_this_loss | ~old.evaluated | old.stalled | (new.steps != old.steps)

    # Inside the loop `point` stands for the weights, which saves a copy at each step.
    initial = state._replace(params=None, point=state.params), ~state.evaluated
    state, _ = lax.while_loop(should_continue, body, initial)
    return state._replace(params=state.point)


def _was_step_undone(state: LbfgsState) -> Array:
    """Returns whether something else moved weights back to where the last step began.

    A bound on the weights does that. The history then leads to a minimum that is out of reach, and
    only going straight downhill finds the best point within reach. After any other move, such as
    `lookahead`'s, the history still helps.
    """
    row = (state.pairs - 1).astype(jnp.uint32) % len(state.slopes)
    move = jax.tree.map(jnp.subtract, state.params, state.point)

    def undoing_elements(move: Array, steps: Array) -> Array:
        net_move = move + lax.dynamic_index_in_dim(steps, row, keepdims=False)
        return jnp.where(abs(net_move) < 0.01 * abs(move), move, 0)

    # Among many weights, a few are moved back by chance, so these must dominate the move.
    return l2_norm(jax.tree.map(undoing_elements, move, state.s)) > 0.5 * l2_norm(move)


@jax.custom_jvp
def _forbid_derivative(loss: Array) -> Array:
    """Returns `loss` unchanged, but raises a clear error if JAX differentiates through it."""
    return loss


@_forbid_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    """Raises the error that says that L-BFGS is not differentiable."""
    raise TypeError(
        "L-BFGS is not differentiable: apply jax.lax.stop_gradient to its inputs or, for the "
        "derivative of the minimum, use jax.lax.custom_root as docs/guide/choosing.md shows"
    )


def value_and_grad_on_buffers(
    loss_fn: Callable[[Params], Any], layout: Layout, fixed: Buffers
) -> ValueAndGrad:
    """Returns a function from the trainable buffers to the loss and its gradient, as buffers.

    `loss_fn` takes the user's pytree, which is put together from those buffers and the `fixed`
    ones.
    """

    def loss_of(trainable: list[Any]) -> Array:
        per_leaf = zip(trainable, layout.split(fixed), layout.leaves, strict=True)
        leaves = [constant if x is None else x.astype(leaf.dtype) for x, constant, leaf in per_leaf]
        loss = loss_fn(layout.tree_def.unflatten(leaves))
        if not is_real(loss) or jnp.ndim(loss) != 0:
            raise TypeError(f"loss_fn must return one real number, got {describe(loss)}")
        return jnp.asarray(loss, None if is_inexact(jnp.result_type(loss)) else float)

    def value_and_grad(buffers: Buffers) -> tuple[Array, Buffers]:
        if len(buffers) + len(fixed) < len(layout.leaf_indices):
            raise TypeError("lbfgs must move every parameter that is not frozen")
        # Differentiating through `split` would pad each leaf's gradient to a whole buffer.
        loss, grads = jax.value_and_grad(loss_of)(layout.split(buffers))
        return _forbid_derivative(loss), layout.join(grads)

    return value_and_grad


class _LbfgsStage(TreeRule):
    """A rule on the whole tree that computes its own gradients."""

    needs_gradients = False

    def __init__(self, template: Recipe) -> None:
        super().__init__(template, _SLOTS, elementwise=True, entry_names=LbfgsState._fields)

    def _view_functions_and_state(self, context: StageContext, node: Node) -> Any:
        """Gives the update the context too, with which it makes the pytree that the loss takes."""
        view, (init, update, get_params), state = super()._view_functions_and_state(context, node)
        return view, (init, partial(update, context), get_params), state

    def step(self, context: StageContext, grads: Buffers, node: Node) -> Node:
        # A wrapper that clips or smooths the gradients would silently do nothing here. Their values
        # are not known while tracing, so only their identity shows that they were left alone.
        if any(g is not context.gradients[key] for key, g in grads.items()):
            raise TypeError("lbfgs finds its own gradients, so no wrapper can change them")
        return super().step(context, grads, node)


# Its steps divide by small differences of its slots, so none may be rounded.
@stage_maker(_LbfgsStage, roles=Roles(dict.fromkeys(_SLOTS, "exact")))
def lbfgs(loss_fn: Annotated[Any, Kind(check=check_callable)], history: Count = 10) -> Any:
    """L-BFGS with a strong-Wolfe line search, as a triple. `minimize` is the whole loop.

    Each search leaves the gradient at its end, so call `opt_update(i, None, state)`; a gradient
    that is passed is not used. A failed search leaves the weights as they were. `counters`
    gives `loss`, `evaluations` and `stalled`.

    Args:
        loss_fn: gives one real number for the parameters, and always the same one.
        history: how many past steps shape the next. Each costs two copies of the weights.

    >>> opt_init, opt_update, get_params = minopt.lbfgs(lambda x: (x - 3) ** 2)
    >>> print(f"{get_params(opt_update(1, None, opt_update(0, None, opt_init(0.0)))):.3f}")
    3.000
    """

    def update(context: StageContext, i: Step, grads: Buffers, state: LbfgsState) -> LbfgsState:
        # After `set_params`, or inside `lookahead`, the loss that is kept is another point's.
        state = state._replace(evaluated=state.evaluated & _trees_equal(state.params, state.point))
        state = _clear_history(state, _was_step_undone(state))
        value_and_grad = value_and_grad_on_buffers(loss_fn, context.layout, context.fixed_weights)
        return iterate_until(value_and_grad, state, lambda new: new.steps != state.steps)

    return partial(start, history=history), update, first_slot
