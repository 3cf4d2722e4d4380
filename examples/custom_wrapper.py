"""Writes two wrappers: sharpness-aware minimization, and a projection onto bounds."""

import jax
import jax.numpy as jnp
from common import Classifier, batch_at, digits

import minopt
from minopt import kit


@kit.wrapper(slots=("origin",), clock="updates", evaluate="origin")
def sharpness_aware(inner, rho: kit.NonNegative = 0.05):
    """SAM (Foret et al., 2021). Call it twice with each batch.

    The first call climbs a distance `rho`. The second gives the gradient from up there to
    `inner`, at the weights where the climb began.
    """

    def init(params):
        return inner.init(params), {"origin": params, "climbed": False, "updates": 0}

    def climb(i, grads, state, own):
        x, scale = inner.params(state), rho / (minopt.l2_norm(grads) + 1e-12)
        above = jax.tree.map(lambda x, g: x + scale * g, x, grads)
        return inner.set_params(state, above), own | {"origin": x, "climbed": True}

    def descend(i, grads, state, own):
        state = inner.update(i, grads, inner.set_params(state, own["origin"]))
        return state, {"origin": inner.params(state), "climbed": False, "updates": i + 1}

    def update(i, grads, state, own):
        return jax.lax.cond(own["climbed"], descend, climb, i, grads, state, own)

    return init, update


# It treats each element on its own, so it may see many small leaves as one array.
@kit.wrapper(elementwise=True)
def bounded(
    inner, lower: kit.PerLeaf[kit.Number] = -jnp.inf, upper: kit.PerLeaf[kit.Number] = jnp.inf
):
    """`minopt.projected` for a box, with bounds that may be scheduled or differ between leaves."""

    def inside(params):
        return jax.tree.map(jnp.clip, params, lower, upper)

    def update(i, grads, state, own):
        # `set_params` would leave slow and averaged weights outside the box.
        return inner.map_points(inner.update(i, grads, state), inside), own

    return lambda params: (inner.init(params), {}), update


def main():
    training, held_out = digits()
    model = Classifier(64)
    opt = sharpness_aware(bounded(minopt.adam(minopt.cosine_decay(1e-2, 1000)), -0.5, 0.5))
    step = minopt.make_step(opt, model.loss)
    state = opt.init_fn(model.init(jax.random.key(0)))
    for i in range(2000):
        _, state = step(i, state, *batch_at(i // 2, training))
    params = minopt.eval_params(state)
    print(f"Largest weight: {max(abs(x).max() for x in jax.tree.leaves(params)):.2f}")
    print(f"Held-out accuracy: {model.accuracy(params, *held_out):.1%}")


if __name__ == "__main__":
    main()
