"""Work that is done only at some steps."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from . import workarounds
from .arrays import is_traced, match_dtypes
from .jaxprs import FACTORIZATIONS, uses_any
from .types import Array

T = TypeVar("T")
Leaves = list[Array]
# Traced functions of `(closure, *leaves)`, to run in turn.
Steps = tuple[Callable[..., Leaves], ...]


def when(
    condition: Any,
    function: Callable[[T], T],
    value: T,
    then: Callable[[T], T] | None = None,
    *,
    likely: bool = False,
) -> T:
    """`function(value)` if `condition` holds, else `value`, without doing the work.

    The result has the dtypes of `value`.

    `then` is applied to the function's result. Use it to clear an array that the function
    reads: if the function did both, XLA would copy that array.

    `likely` says that the condition nearly always holds. A GPU then always does the work and
    selects the result, which spares the host a wait, unless the work itself branches or loops.
    """
    functions = [function] if then is None else [function, then]
    if not is_traced(condition):
        for f in functions if condition else ():
            value = _with_old_dtypes(f(value), value)
        return value
    leaves, tree_def = jax.tree.flatten(value)
    leaves = [workarounds.mark_varying(x, workarounds.varying_axes(condition)) for x in leaves]

    def on_leaves(f: Callable[[T], T], leaves: Leaves) -> Leaves:
        old = tree_def.unflatten(leaves)
        new = jax.tree.leaves(match_dtypes(f(old), old))
        return list(map(workarounds.mark_varying, new, map(workarounds.varying_axes, leaves)))

    # One trace serves every platform. It also turns what a function closes over into
    # arguments, which a derivative rule needs.
    traces = [jax.make_jaxpr(functools.partial(on_leaves, f))(leaves) for f in functions]
    for trace in traces:  # In `shard_map`, a result may differ between shards where none did.
        axes = [workarounds.varying_axes(kind) for kind in trace.out_avals]
        if axes != list(map(workarounds.varying_axes, leaves)):
            value = tree_def.unflatten(map(workarounds.mark_varying, leaves, axes))
            return when(condition, function, value, then, likely=likely)
    steps = tuple(jax.jit(functools.partial(jax.core.eval_jaxpr, t.jaxpr)) for t in traces)
    closures = [t.consts for t in traces]
    on_gpu = functools.partial(_loop, steps)
    if likely and all(map(_is_safe_to_discard, traces)):
        on_gpu = functools.partial(_always, [trace.jaxpr for trace in traces])
    return tree_def.unflatten(_run(steps, on_gpu, condition.astype(bool), closures, leaves))


def _with_old_dtypes(new: T, old: T) -> T:
    """Returns what a function made of `old`, cast as it would be under a traced condition."""
    try:
        return match_dtypes(new, old)
    except (TypeError, ValueError):
        warnings.warn(
            "the function in `when` changed the structure or a shape of its value, which will "
            "fail once the condition is traced",
            stacklevel=3,
        )
        return new


def _is_safe_to_discard(trace: Any) -> bool:
    """Returns whether a GPU can run this work on any input, such as NaN, and drop its result."""
    control_flow = {"cond", "scan", "while", *FACTORIZATIONS}
    return not trace.effects and not uses_any(trace, control_flow, platform="cuda")


def _always(jaxprs: list[Any], due: Array, closures: list[Leaves], old: Leaves) -> Leaves:
    """Does the work, and keeps its result only if it is due.

    The jaxprs are inlined. With a `jit` between the work and the select, the H100 compiler of
    jax 0.10.2 copies the weights in `guarded(monitored(...))`.
    """
    new = old
    for jaxpr, closure in zip(jaxprs, closures, strict=True):
        new = jax.core.eval_jaxpr(jaxpr, closure, *new)
    return _select(due, new, old)


def _branches(steps: Steps, due: Array, closures: list[Leaves], leaves: Leaves) -> Leaves:
    def taken(step: Callable[..., Leaves], closure: Leaves, old: Leaves) -> tuple[bool, Leaves]:
        return True, _select(workarounds.unbatch_predicate(due)[1], step(closure, *old), old)

    # A branch gives the next its condition, so that XLA must run them in order.
    going = workarounds.unbatch_predicate(due)[0]
    for pair in zip(steps, closures, strict=True):
        run = functools.partial(taken, *pair)
        going, leaves = lax.cond(going, run, lambda old: (False, old), leaves)
    return leaves


def _loop(steps: Steps, due: Array, closures: list[Leaves], leaves: Leaves) -> Leaves:
    """Runs once or not at all. On a GPU, XLA copies what passes through a branch."""

    def trip(carry: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
        first, old = carry
        leaves = steps[0](closures[0], *old)
        if len(steps) > 1:
            # A kernel overwrites an array only with a result that seems to depend on it.
            leaves = _select(first, steps[1](closures[1], *leaves), leaves)
        return ~first, _select(workarounds.unbatch_predicate(due)[1], leaves, old)

    anywhere = workarounds.unbatch_predicate(due)[0]
    return lax.while_loop(lambda carry: carry[0] & anywhere, trip, (jnp.array(True), leaves))[1]


def _select(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(functools.partial(lax.select, condition), a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(steps: Steps, on_gpu: Callable[..., Leaves], *operands: Any) -> Leaves:
    branches = functools.partial(_branches, steps)
    return lax.platform_dependent(*operands, cuda=on_gpu, rocm=on_gpu, default=branches)


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(steps: Steps, on_gpu: Any, primals: Any, tangents: Any) -> Any:
    """A branch on every platform, since a loop has no derivative in reverse mode.

    Nor has a branch in a rule like this one, once `vmap` has batched its condition.
    """
    anywhere, here = workarounds.unbatch_predicate(primals[0])
    (values, tree_def), slopes = jax.tree.flatten(primals[1:]), jax.tree.leaves(tangents[1:])
    # The rest stay constants: a slope of 0 times an infinite derivative would be NaN.
    moving = {n: s for n, s in enumerate(slopes) if not isinstance(s, SymbolicZero)}

    def taken(closures: list[Leaves], old: Leaves) -> Leaves:
        closures, leaves = _select(here, (closures, old), lax.stop_gradient((closures, old)))
        for step, closure in zip(steps, closures, strict=True):
            leaves = step(closure, *leaves)
        return _select(here, leaves, old)

    def run(moved: dict[int, Array]) -> Leaves:
        operands = tree_def.unflatten(moved.get(*pair) for pair in enumerate(values))
        return lax.cond(anywhere, taken, lambda closures, old: old, *operands)

    return jax.jvp(run, ({n: values[n] for n in moving},), (moving,))
