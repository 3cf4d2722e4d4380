"""`when`, which runs a function only if a condition holds, in the way that suits each platform."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from . import workarounds
from .arrays import is_traced, match_dtypes
from .jaxprs import FACTORIZATIONS, uses_any
from .types import Array

T = TypeVar("T")
Leaves = list[Array]
# The `function` of `when`, and its `then` if there is one, after tracing. Each is called as
# `phase(closure, *leaves)`, where `closure` lists the arrays that the function closed over.
Phases = tuple[Callable[..., Leaves], ...]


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
            value = match_dtypes(f(value), value)
        return value
    leaves, tree_def = jax.tree.flatten(value)
    leaves = [workarounds.mark_varying(x, workarounds.varying_axes(condition)) for x in leaves]

    def apply_to_leaves(f: Callable[[T], T], leaves: Leaves) -> Leaves:
        old = tree_def.unflatten(leaves)
        new = jax.tree.leaves(match_dtypes(f(old), old))
        return list(map(workarounds.mark_varying, new, map(workarounds.varying_axes, leaves)))

    # One trace serves every platform. It also turns what a function closes over into
    # arguments, which a derivative rule needs.
    traces = [jax.make_jaxpr(functools.partial(apply_to_leaves, f))(leaves) for f in functions]
    # In `shard_map`, a result may vary over mesh axes that its input does not vary over. Both
    # outcomes must have one type, so in that case mark the input as varying too, and start again.
    for trace in traces:
        axes = [workarounds.varying_axes(aval) for aval in trace.out_avals]
        if axes != list(map(workarounds.varying_axes, leaves)):
            value = tree_def.unflatten(map(workarounds.mark_varying, leaves, axes))
            return when(condition, function, value, then, likely=likely)
    jaxprs, closures = list(map(workarounds.without_closure, traces)), [t.consts for t in traces]
    phases = tuple(jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr)) for jaxpr in jaxprs)
    on_gpu = functools.partial(_run_in_while_loop, phases)
    if likely and all(map(_is_safe_to_discard, traces)):
        on_gpu = functools.partial(_run_and_select, jaxprs)
    new_leaves = _run_conditionally(phases, on_gpu, condition.astype(bool), closures, leaves)
    return tree_def.unflatten(new_leaves)


def _is_safe_to_discard(trace: Any) -> bool:
    """Returns whether a GPU can run this jaxpr on any input, such as NaN, and drop its result.

    It can if the jaxpr has no effects, no control flow and no matrix factorization.
    """
    control_flow = {"cond", "scan", "while", *FACTORIZATIONS}
    return not trace.effects and not uses_any(trace, control_flow, platform="cuda")


def _run_and_select(
    jaxprs: list[Any], predicate: Array, closures: list[Leaves], old: Leaves
) -> Leaves:
    """Runs the jaxprs in any case, and returns their result if `predicate` holds, else `old`.

    This is how a GPU runs `when(..., likely=True)`: the host need not wait for the predicate. The
    jaxprs are inlined. With a `jit` between them and the select, the H100 compiler of jax 0.10.2
    copies the weights in `guarded(monitored(...))`.
    """
    new = old
    for jaxpr, closure in zip(jaxprs, closures, strict=True):
        new = jax.core.eval_jaxpr(jaxpr, closure, *new)
    return _select_tree(predicate, new, old)


def _run_in_cond(
    phases: Phases, predicate: Array, closures: list[Leaves], leaves: Leaves
) -> Leaves:
    """Returns `leaves` after the phases if `predicate` holds, with a `lax.cond` for each phase.

    This is how `when` runs everywhere but on a GPU. Under `vmap`, the phases run if the predicate
    holds for any example, and the other examples keep their old values.
    """

    def run_phase(
        phase: Callable[..., Leaves], closure: Leaves, old: Leaves
    ) -> tuple[bool, Leaves]:
        _, holds_here = workarounds.unbatch_predicate(predicate)
        return True, _select_tree(holds_here, phase(closure, *old), old)

    # Each `cond` returns the predicate of the next, so that XLA must run them in order.
    should_run = workarounds.unbatch_predicate(predicate)[0]
    for phase, closure in zip(phases, closures, strict=True):
        run = functools.partial(run_phase, phase, closure)
        should_run, leaves = lax.cond(should_run, run, lambda old: (False, old), leaves)
    return leaves


def _run_in_while_loop(
    phases: Phases, predicate: Array, closures: list[Leaves], leaves: Leaves
) -> Leaves:
    """Returns `leaves` after the phases if `predicate` holds, by a loop that runs once or never.

    This is how a GPU usually runs `when`. There XLA copies the arrays that pass through a
    `lax.cond`, but updates a loop's carry in place.
    """

    def body(carry: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
        is_first_iteration, old = carry
        leaves = phases[0](closures[0], *old)
        if len(phases) > 1:
            # This select is always true. XLA overwrites an array in place only with a result
            # that seems to depend on it.
            leaves = _select_tree(is_first_iteration, phases[1](closures[1], *leaves), leaves)
        run_again = ~is_first_iteration
        _, holds_here = workarounds.unbatch_predicate(predicate)
        return run_again, _select_tree(holds_here, leaves, old)

    holds_anywhere = workarounds.unbatch_predicate(predicate)[0]
    initial = jnp.array(True), leaves
    return lax.while_loop(lambda carry: carry[0] & holds_anywhere, body, initial)[1]


def _select_tree(condition: Array, a: Any, b: Any) -> Any:
    """Returns the pytree `a` if `condition` holds, else `b`, with a `lax.select` for each leaf."""
    return jax.tree.map(functools.partial(lax.select, condition), a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_conditionally(phases: Phases, on_gpu: Callable[..., Leaves], *operands: Any) -> Leaves:
    """Runs the phases if the predicate holds: by `on_gpu` on a GPU, and else by `_run_in_cond`.

    The `operands` are the predicate, the phases' closures, and the leaves.
    """
    in_cond = functools.partial(_run_in_cond, phases)
    return lax.platform_dependent(*operands, cuda=on_gpu, rocm=on_gpu, default=in_cond)


@functools.partial(_run_conditionally.defjvp, symbolic_zeros=True)
def _run_conditionally_jvp(phases: Phases, on_gpu: Any, primals: Any, tangents: Any) -> Any:
    """Differentiates `_run_conditionally` as a single `lax.cond`, on every platform.

    The GPU's while loop has no derivative in reverse mode. Nor has a `cond` inside a custom JVP
    rule, once `vmap` has batched its predicate, so the predicate is unbatched first. The `cond`
    then runs if the predicate holds for any example. The other examples keep their old values, and
    take no derivative through the phases.
    """
    holds_anywhere, holds_here = workarounds.unbatch_predicate(primals[0])
    values, tree_def = jax.tree.flatten(primals[1:])

    def stop_unless_it_holds(x: Array) -> Array:
        """Under `vmap`, an example whose predicate is false takes no derivative through `x`."""
        keeps_type = workarounds.varying_axes(holds_here) <= workarounds.varying_axes(x)
        return lax.select(holds_here, x, lax.stop_gradient(x)) if keeps_type else x

    def run_phases(closures: list[Leaves], old: Leaves) -> Leaves:
        closures, leaves = jax.tree.map(stop_unless_it_holds, (closures, old))
        for phase, closure in zip(phases, closures, strict=True):
            leaves = phase(closure, *leaves)
        return _select_tree(holds_here, leaves, old)

    def run(*values: Array) -> Leaves:
        operands = tree_def.unflatten(values)
        return lax.cond(holds_anywhere, run_phases, lambda closures, old: old, *operands)

    return workarounds.jvp_of_some(run, values, jax.tree.leaves(tangents[1:]))
