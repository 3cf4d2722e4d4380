"""Gradient accumulation."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from minopt import kit
from minopt.kit import ops

from .guarded import initial_skip_counters, run_skip_test


def refuse_summed_rates(wrapper_name: str, inner: kit.Inner) -> None:
    """Raises if a wrapper that sums `given` values would sum a step size."""
    for name in inner.given_rates:
        raise TypeError(
            f"{wrapper_name}(mean=False) would sum the step size given({name!r}) as well as the "
            f"gradients: write adjustable({name!r}, ...) and set it with adjust, or use mean=True"
        )


@kit.wrapper(
    elementwise=True,
    slots=("accumulator",),
    roles=dict(accumulator="moment", mini_step="window", given="gathered", should_skip="verdict"),
    clock="gradient_step",
    period="every",
    lasting=lambda name: True,  # A reset loses no gradient.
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

    The schedules inside read the count of finished updates. In a fresh state that starts from the
    first `i`, as `i // every`, or at 0 if `every` is no constant. `given` values are averaged, or
    summed, as the gradients are.

    Args:
        every: a whole number, or a function of the count of finished updates.
        mean: False sums the gradients instead.
        skip: `(grads, gradient_step, params) -> (should_skip, report)`. A skipped
            gradient leaves no trace but the counters that `guarded` keeps too.
        accumulator_dtype: by default that of the weights, and float32 at least.

    >>> opt_init, opt_update, get_params = minopt.accumulate(minopt.sgd(1.0), 2)
    >>> state = opt_update(0, 1.0, opt_init(0.0))
    >>> print(get_params(state), get_params(opt_update(1, 3.0, state)))
    0.0 -2.0
    """

    def init(params: kit.Params) -> tuple[kit.State, kit.Own]:
        counters: kit.Own = {"mini_step": jnp.int32(0), "gradient_step": jnp.int32(0)}
        total = {"accumulator": jax.tree.map(lambda x: ops.zeros(x, accumulator_dtype), params)}
        if inner.given:
            counters["given"] = {name: jnp.zeros(()) for name in inner.given}
        state = inner.init(params)
        skip_counters = initial_skip_counters(skip, inner, params, state) if skip else {}
        return state, counters | total | skip_counters

    def update(
        i: kit.Step, grads: kit.Params, state: kit.State, own: kit.Own
    ) -> tuple[kit.State, kit.Own]:
        mini_step, step = own["mini_step"], own["gradient_step"]
        same_givens = own.get("given", {}).keys() == inner.given.keys()
        if ("report" in own) != (skip is not None) or not same_givens:
            raise TypeError(
                "accumulate was given a state made with another skip argument, or other givens"
            )
        if not mean:
            refuse_summed_rates("accumulate", inner)
        entries = run_skip_test(skip, inner, grads, state, own) if skip else {}
        skipped = entries.get("should_skip", False)

        def add(old: kit.Array, new: kit.Array) -> kit.Array:
            """Returns the running mean or sum with `new` in it, unless this step is skipped."""
            new = old + (new - old) / (mini_step + 1) if mean else old + new
            return jnp.where(skipped, old, new) if skip else new

        def add_gradient(old: kit.Array, g: kit.Array) -> kit.Array:
            # It is rounded before `when` branches, or the branch would hold a float32 copy.
            total = add(old, g)
            dtype = ops.zeros(g, accumulator_dtype).dtype
            rounding_step = mini_step + 101 * (step % 2**20)  # Varies the noise from call to call.
            return ops.narrow(total, dtype, rounding_step)

        def add_given(old: kit.Array, new: kit.Array) -> kit.Array:
            # The running mean would subtract one infinite limit from another.
            return jnp.where(jnp.isinf(old) & ~jnp.isnan(new), old, add(old, new))

        given = jax.tree.map(add_given, own.get("given", {}), inner.given)

        # A branch that is always taken would wait for the device, and skip nothing.
        always_applies = isinstance(every, int) and every == 1 and skip is None
        should_apply = always_applies or (mini_step + 1 >= every) & jnp.logical_not(skipped)
        total = jax.tree.map(add_gradient, own["accumulator"], grads)
        state, total = inner._update_if(should_apply, i, total, state, given, clear=True)
        if given:
            entries["given"] = jax.tree.map(lambda x: jnp.where(should_apply, 0, x), given)
        return state, entries | {
            "accumulator": total,
            "mini_step": jnp.where(should_apply, 0, jnp.where(skipped, mini_step, mini_step + 1)),
            "gradient_step": jnp.where(should_apply, ops.increment(step), step),
        }

    return init, update
