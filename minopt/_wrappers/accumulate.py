"""Gradient accumulation."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .skip import initial_skip_counters, run_skip_test


def _cleared(both: tuple[kit.State, kit.Params]) -> tuple[kit.State, kit.Params]:
    return both[0], jax.tree.map(jnp.zeros_like, both[1])


@kit.wrapper(
    elementwise=True,
    slots=("accumulator",),
    roles=dict(accumulator="moment"),
    clock="gradient_step",
    lasting=lambda name: name != "age",  # A reset restarts bias correction, and loses no gradient.
    pure=True,
)
def accumulate(
    inner: kit.Inner,
    every: Annotated[Any, kit.Count, kit.Argument(varies_by="step", reported=False)],
    mean: kit.Flag = True,
    skip: kit.Function | None = None,
    accumulator_dtype: kit.DType = None,
) -> kit.WrapperPair:
    """Averages `every` gradients, then runs `inner` once.

    The step that `inner` and its schedules see is the count of finished updates. `given`
    values are averaged, or summed, as the gradients are.

    Args:
        every: a whole number, or a function of the count of finished updates.
        mean: False sums the gradients instead.
        skip: `(grads, gradient_step, params) -> (should_skip, report)`. A skipped
            gradient leaves no trace but the report, which `counters` gives.
        accumulator_dtype: by default that of the weights, and float32 at least.

    >>> opt_init, opt_update, get_params = minopt.accumulate(minopt.sgd(1.0), 2)
    >>> state = opt_update(0, 1.0, opt_init(0.0))
    >>> print(get_params(state), get_params(opt_update(1, 3.0, state)))
    0.0 -2.0
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        own: kit.Own = {name: jnp.int32(0) for name in ("mini_step", "gradient_step", "age")}
        total = {"accumulator": jax.tree.map(lambda x: ops.zeros(x, accumulator_dtype), params)}
        if inner.given:
            own["given"] = {name: jnp.zeros(()) for name in inner.given}
        state = inner.init(params)
        return state, own | total | (
            initial_skip_counters(skip, inner, params, state) if skip else {}
        )

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        n, step, age = own["mini_step"], own["gradient_step"], own["age"]
        same_givens = own.get("given", {}).keys() == inner.given.keys()
        if ("report" in own) != (skip is not None) or not same_givens:
            raise TypeError(
                "accumulate was given a state made with another skip argument, or other givens"
            )
        entries = run_skip_test(skip, inner, grads, step, state) if skip else {}
        skipped = entries.get("should_skip", False)

        def add(old: kit.Array, new: kit.Array) -> kit.Array:
            new = old + (new - old) / (n + 1) if mean else old + new
            return jnp.where(skipped, old, new) if skip else new

        def add_gradient(old: kit.Array, g: kit.Array) -> kit.Array:
            # Rounded before the branches, which would else hold a float32 copy.
            return ops.narrow(
                add(old, g), ops.zeros(g, accumulator_dtype).dtype, n + 101 * (step % 2**20)
            )

        def add_given(old: kit.Array, new: kit.Array) -> kit.Array:
            # The running mean would subtract one infinite limit from another.
            return jnp.where(jnp.isinf(old) & ~jnp.isnan(new), old, add(old, new))

        given = jax.tree.map(add_given, own.get("given", {}), inner.given)

        def finish(both: tuple[kit.State, kit.Params]) -> tuple[kit.State, kit.Params]:
            return inner.update(age, both[1], both[0], **given), both[1]

        # A branch that is always taken would wait for the device, and skip nothing.
        always = isinstance(every, int) and every == 1 and skip is None
        full = always or (n + 1 >= every) & jnp.logical_not(skipped)
        total = jax.tree.map(add_gradient, own["accumulator"], grads)
        state, total = ops.when(full, finish, (state, total), then=_cleared)
        if given:
            entries["given"] = jax.tree.map(lambda x: jnp.where(full, 0, x), given)
        return state, entries | {
            "accumulator": total,
            "mini_step": jnp.where(full, 0, jnp.where(skipped, n, n + 1)),
            "gradient_step": jnp.where(full, ops.increment(step), step),
            "age": jnp.where(full, ops.increment(age), age),
        }

    return init, update
