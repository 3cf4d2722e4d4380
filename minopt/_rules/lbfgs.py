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

from .._base.arrays import is_explicitly_sharded, is_inexact
from .._base.branch import when
from .._base.checks import check_callable, describe, is_real
from .._base.norms import l2_norm
from .._base.types import Array, Buffers, Params, Step, TreeTriple
from .._lift.makers import stage_maker
from .._lift.wrapper import TreeRule
from .._recipes.kinds import WithContext
from .._recipes.recipe import Recipe
from .._recipes.stage import Stage
from .._state.layout import Layout
from .._state.roles import Roles
from ..kit import Count, first_slot
from .line_search import MAX_TRIALS, Point, ValueAndGrad, dot, search

PATIENCE = 15  # Evaluations in a row that may lower neither the loss nor the gradient.
PROBES = 10  # And the trials after those that may only measure the curvature.


class LbfgsState(NamedTuple):
    params: Params
    point: Params  # Where `loss` and `grads` were taken, if `evaluated`.
    grads: Params
    s: Params  # S and Y are rings, with a leading axis of length `history`.
    y: Params
    loss: Array
    steepest: Array  # The largest modulus in `grads`.
    inverse: Array  # R⁻¹. A row of the rings that is not in use has zeros here.
    curvatures: Array  # D.
    slopes: Array  # S g.
    scale: Array  # γ.
    pairs: Array  # How many have been stored since the history was cleared.
    records: Array  # The lowest `loss` and `steepest` so far,
    idle: Array  # and the evaluations since either clearly fell.
    steps: Array
    evaluations: Array
    evaluated: Array
    stalled: Array  # Nothing more can be gained from this point.


_SLOTS, _COUNTERS = LbfgsState._fields[:5], LbfgsState._fields[5:]


def start(params: Params, history: int) -> LbfgsState:
    """A state with nothing evaluated. Its scalars are as precise as the best weights."""
    wide = any(jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(params))
    dtype = jnp.float64 if wide else jnp.float32

    def ring(x: Array) -> Array:
        return jnp.broadcast_to(jnp.zeros_like(x), (history, *x.shape))

    trees = {name: jax.tree.map(jnp.zeros_like, params) for name in ("point", "grads")}
    rings = {name: jax.tree.map(ring, params) for name in ("s", "y")}
    shapes = {"loss": (), "steepest": (), "scale": (), "records": (2,)}
    shapes |= {"inverse": (history, history), "curvatures": (history,), "slopes": (history,)}
    reals = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
    counts = {name: jnp.int32(0) for name in ("pairs", "idle", "steps", "evaluations")}
    flags = {name: jnp.bool_(False) for name in ("evaluated", "stalled")}
    return LbfgsState(params, **trees, **rings, **reals, **counts, **flags)


def _product(a: Array, b: Array, axes: int = 1) -> Array:
    return jnp.tensordot(a, b, axes, precision=lax.Precision.HIGHEST)


def _project(ring: Params, tree: Params, like: Array) -> Array:
    """The inner product of each row with `tree`."""
    total = jnp.zeros_like(like)
    for rows, x in zip(jax.tree.leaves(ring), jax.tree.leaves(tree), strict=True):
        if is_explicitly_sharded(
            x
        ):  # A matrix product refuses to sum over an explicit mesh's shards.
            part = jnp.sum(rows * x.conj()[None], range(1, rows.ndim))
        else:
            part = _product(rows, x.conj(), x.ndim)
        total += part.real.astype(like.dtype)
    return total


def _combine(scale: Array, tree: Params, weights: Array, ring: Params) -> Params:
    """`scale · tree`, less a weighted sum of the rows."""

    def one(x: Array, rows: Array) -> Array:
        return scale.astype(x.dtype) * x - _product(weights.astype(x.dtype), rows)

    return jax.tree.map(one, tree, ring)


def _largest(tree: Params, dtype: Any) -> Array:
    """The largest modulus. A NaN counts as infinite: XLA's `max` may skip it in a long array."""
    moduli = [jnp.where(jnp.isnan(x), jnp.inf, abs(x)) for x in jax.tree.leaves(tree)]
    return jnp.array([0, *(x.max(initial=0).astype(dtype) for x in moduli)], dtype).max()


def _direction(state: LbfgsState) -> Params:
    u = _product(state.inverse, state.slopes)
    q = _combine(state.scale, state.grads, state.scale * u, state.y)
    v = _product(state.curvatures * u - _project(state.y, q, u), state.inverse)
    return _combine(jnp.array(-1), q, v, state.s)


def _remember(state: LbfgsState, new: Point, wanted: Array) -> LbfgsState:
    """Puts the step to `new` in the place of the oldest, and brings S g and γ up to date."""
    dtype, row = state.loss.dtype, state.pairs.astype(jnp.uint32) % len(state.slopes)
    s = jax.tree.map(jnp.subtract, new.params, state.point)
    y = jax.tree.map(jnp.subtract, new.grads, state.grads)
    curvature = dot(s, y, dtype)
    # Only a step along which the loss curves upwards keeps the next direction downhill.
    useful = wanted & (curvature > 0) & jnp.isfinite(curvature + 1 / curvature)

    def store(rings: Params) -> Params:
        write = partial(lax.dynamic_update_index_in_dim, index=row, axis=0)
        return jax.tree.map(write, rings, (s, y))

    # Outside a branch, XLA would repeat the write for the product below, on a copy of the ring.
    ring_s, ring_y = when(useful, store, (state.s, state.y))
    slopes = _project(ring_s, new.grads, state.slopes)
    # R loses its oldest row and column and gains the column S y, and so does its inverse.
    here = useful & (jnp.arange(len(slopes), dtype=row.dtype) == row)
    kept = jnp.where(here[:, None] | here[None, :], 0, state.inverse)
    column = jnp.where(here, 1, -_product(kept, slopes - state.slopes)) / curvature
    # γ is s·y / y·y. Without a history, it gives the first trial a length of 1.
    norm = l2_norm(jax.tree.map(lambda a, b: jnp.where(useful, a, b), y, new.grads)).astype(dtype)
    otherwise = jnp.where(state.pairs == 0, 1 / norm, state.scale)
    return state._replace(
        s=ring_s,
        y=ring_y,
        slopes=slopes,
        inverse=jnp.where(here[None, :], column[:, None], kept),
        curvatures=jnp.where(here, curvature, state.curvatures),
        scale=jnp.where(useful, curvature / norm / norm, otherwise),
        pairs=state.pairs + useful.astype(jnp.int32),
    )


def _forget(state: LbfgsState, due: Array) -> LbfgsState:
    """Clears the history, if that is `due`."""
    pairs, inverse = (jnp.where(due, 0, x) for x in (state.pairs, state.inverse))
    return state._replace(pairs=pairs, inverse=inverse)


def _recover(state: LbfgsState, due: Array) -> LbfgsState:
    """Finds S g and γ anew, after a search that did not move or before a probe."""

    def anew(old: tuple[Array, Array]) -> tuple[Array, Array]:
        # A probe is long enough that its pair does not just measure rounding.
        probe = 1000 * jnp.finfo(state.loss.dtype).eps * l2_norm(state.point)
        length = jnp.where(state.idle >= PATIENCE, probe, 1)
        return _project(state.s, state.grads, state.slopes), length / l2_norm(state.grads)

    slopes, scale = when(due, anew, (state.slopes, state.scale))
    return state._replace(slopes=slopes, scale=scale)


def _equal(a: Any, b: Any) -> Array:
    same = jax.tree.map(partial(jnp.array_equal, equal_nan=True), a, b)
    return jnp.array(jax.tree.leaves(same), bool).all()


def _advance(value_and_grad: ValueAndGrad, state: LbfgsState) -> LbfgsState:
    """One search or, if the point is new or the run has stalled, one evaluation there.

    In a narrow valley, steps can shrink until rounding spoils them, while longer ones along the
    valley would still gain. So before it gives up, it builds a new history from *probes*: single
    trials, which are remembered even if they are not taken.
    """
    stay, spent = ~state.evaluated | state.stalled, state.stalled | (state.idle >= PATIENCE)
    probing = spent & ~stay
    old = Point(state.point, state.loss, state.grads)
    last, found, trials = search(value_and_grad, old, _direction(state), stay, probing)
    new, moved = jax.tree.map(partial(jnp.where, found), last, old), found & ~stay
    steepest = _largest(new.grads, new.loss.dtype)
    levels = jnp.stack([new.loss, steepest])
    # Near the limit of precision, steps go on being found that gain nothing.
    # So the loss must fall by a few roundings, or the gradient by a tenth.
    margins = jnp.array([4 * jnp.finfo(levels.dtype).eps, 0.1], levels.dtype)
    gained = stay | (levels < state.records - margins * abs(state.records))
    idle = jnp.where(gained.any(), 0, state.idle + trials)
    # A failure clears the history, so that one more search goes straight downhill. That is no
    # use if this one did, or if it was cut short by rounding.
    failed = ~probing & ~found
    rounded = (trials > 0) & (trials < MAX_TRIALS)
    stuck = (failed & ((state.pairs == 0) | rounded)) | (~probing & (idle >= PATIENCE))
    after = _remember(_forget(state, spent & stay), last, moved | probing)._replace(
        point=new.params,
        grads=new.grads,
        loss=new.loss,
        steepest=steepest,
        records=jnp.where(gained, levels, state.records),
        idle=jnp.where(stuck, PATIENCE, idle),
        steps=state.steps + moved.astype(jnp.int32),
        evaluations=state.evaluations + trials,
        evaluated=jnp.bool_(True),
    )
    # A probe that taught nothing would only be repeated.
    exhausted = (after.pairs == state.pairs) | (idle >= PATIENCE + PROBES)
    after = after._replace(stalled=probing & exhausted)
    after = _recover(_forget(after, failed | stuck), ~found | (after.idle >= PATIENCE))
    # A stall stands if the loss is still what it was.
    stands = state.evaluated & state.stalled & _equal(levels, jnp.stack([old.loss, state.steepest]))
    kept = {name: getattr(state, name) for name in _COUNTERS}
    return after._replace(**{n: jnp.where(stands, x, getattr(after, n)) for n, x in kept.items()})


def descend(
    value_and_grad: ValueAndGrad, state: LbfgsState, finished: Callable[[LbfgsState], Array]
) -> LbfgsState:
    """Takes steps until `finished(state)`, or until nothing more can be gained.

    The loss and gradient that come with `state` may be another function's, as after
    `carry_over`. So a stall ends the loop only if this one has been evaluated at that point.
    """

    def goes_on(carry: tuple[LbfgsState, Array]) -> Array:
        state, checked = carry
        return ~(state.evaluated & ((state.stalled & checked) | finished(state)))

    def step(carry: tuple[LbfgsState, Array]) -> tuple[LbfgsState, Array]:
        old, checked = carry
        new = _advance(value_and_grad, old)
        return new, checked | ~old.evaluated | old.stalled | (new.steps != old.steps)

    # Inside the loop `point` stands for the weights, which saves a copy at each step.
    first = state._replace(params=None, point=state.params), ~state.evaluated
    state, _ = lax.while_loop(goes_on, step, first)
    return state._replace(params=state.point)


def _taken_back(state: LbfgsState) -> Array:
    """Whether weights were moved from outside to where the last step began, as a bound does.

    The history then leads to a minimum that is out of reach, and only going straight downhill
    finds the best point that is not. After another move, such as `lookahead`'s, it still helps.
    """
    row = (state.pairs - 1).astype(jnp.uint32) % len(state.slopes)
    move = jax.tree.map(jnp.subtract, state.params, state.point)

    def taken_back(move: Array, steps: Array) -> Array:
        left = move + lax.dynamic_index_in_dim(steps, row, keepdims=False)
        return jnp.where(abs(left) < 0.01 * abs(move), move, 0)

    # Among many weights, a few are taken back by chance.
    return l2_norm(jax.tree.map(taken_back, move, state.s)) > 0.5 * l2_norm(move)


@jax.custom_jvp
def _underivable(loss: Array) -> Array:
    return loss


@_underivable.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("L-BFGS is not differentiable: apply jax.lax.stop_gradient to its inputs")


def on_buffers(loss_fn: Callable[[Params], Any], layout: Layout, fixed: Buffers) -> ValueAndGrad:
    """The loss and its gradient, as a function of the buffers that are not `fixed`."""

    def loss_of(moving: list[Any]) -> Array:
        triples = zip(moving, layout.split(fixed), layout.leaves, strict=True)
        leaves = [still if x is None else x.astype(leaf.dtype) for x, still, leaf in triples]
        loss = loss_fn(layout.tree_def.unflatten(leaves))
        if not is_real(loss) or jnp.ndim(loss) != 0:
            raise TypeError(f"loss_fn must return one real number, got {describe(loss)}")
        return jnp.asarray(loss, None if is_inexact(jnp.result_type(loss)) else float)

    def value_and_grad(buffers: Buffers) -> tuple[Array, Buffers]:
        if len(buffers) + len(fixed) < len(layout.leaf_indices):
            raise TypeError("lbfgs must move every parameter that is not frozen")
        # Differentiating through `split` would pad each leaf's gradient to a whole buffer.
        loss, grads = jax.value_and_grad(loss_of)(layout.split(buffers))
        return _underivable(loss), layout.join(grads)

    return value_and_grad


def _stage(template: Recipe) -> Stage:
    return TreeRule(template, _SLOTS, True, counters=_COUNTERS, needs_gradients=False).stage()


# Its steps divide by small differences of its slots, so none may be rounded.
@stage_maker(_stage, roles=Roles(dict.fromkeys(_SLOTS, "exact")))
def lbfgs(
    loss_fn: Annotated[Any, WithContext(check=check_callable)], history: Count = 10
) -> TreeTriple:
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
    function, context = loss_fn

    def update(i: Step, grads: Buffers, state: LbfgsState) -> LbfgsState:
        # After `set_params`, or inside `lookahead`, the loss that is kept is another point's.
        state = state._replace(evaluated=state.evaluated & _equal(state.params, state.point))
        state = _forget(state, _taken_back(state))
        value_and_grad = on_buffers(function, context.layout, context.fixed_weights)
        return descend(value_and_grad, state, lambda new: new.steps != state.steps)

    return partial(start, history=history), update, first_slot
