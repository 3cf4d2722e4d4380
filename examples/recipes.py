"""Ideas from papers, each in a few lines of the kit.

This script trains the first four, and the last two, on the digits. For Muon's three successors:

python examples/pretrain.py --compare muon normuon polar_express cautious_decay

frontier.py has four later recipes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from common import Classifier, batch_at, digits

import minopt
from minopt import kit
from minopt.kit import ops


@kit.wrapper
def cautious(inner, floor: kit.Positive = 1e-3):
    """Cautious optimizers (Liang et al., 2024): moves only where the step opposes the gradient.

    The rest of each leaf's step grows to make up for it. Put `compact` outside this wrapper.
    """

    def masked(old, new, g):
        keep = (new - old) * g < 0
        return old + jnp.where(keep, new - old, 0) / jnp.maximum(keep.mean(), floor)

    def update(i, grads, state, own):
        old = inner.params(state)
        state = inner.update(i, grads, state)
        return inner.set_params(state, jax.tree.map(masked, old, inner.params(state), grads)), own

    return lambda params: (inner.init(params), {}), update


@kit.optimizer(whole_tree=True, elementwise=True, slots=("params",))
def polyak(loss: kit.Number, largest: kit.Rate = 1.0, least_loss: kit.Number = 0.0):
    """Stochastic Polyak steps (Loizou et al., 2021). Call it as `polyak(minopt.given("loss"))`."""

    def update(i, grads, params):
        size = jnp.clip(ops.ratio(loss - least_loss, ops.squared_norm(grads)), 0, largest)
        return jax.tree.map(lambda x, g: x - size * g, params, grads)

    return lambda params: params, update, lambda params: params


@kit.optimizer(elementwise=True, slots=("params",))
def langevin(step_size: kit.Rate, temperature: kit.NonNegative = 1.0, seed: kit.Seed = 0):
    """Langevin dynamics (Welling and Teh, 2011): samples from `exp(-loss / temperature)`."""

    def update(i, g, x):
        noise = jax.random.normal(seed, x.shape, x.dtype)
        return x - step_size * g + ops.sqrt(2 * step_size * temperature) * noise

    return lambda x: x, update, lambda x: x


@kit.optimizer(slots=("params", "left", "right"), roles={"left": "exact", "right": "exact"})
def shampoo(step_size: kit.Rate, eps: kit.Positive = 1e-4):
    """Shampoo (Gupta et al., 2018) on one matrix: `x -= step_size L^-¼ g R^-¼`."""

    def inverse_root(gram):
        vectors = ops.eigenvectors(gram)
        values = jnp.sum(vectors * jnp.matmul(gram, vectors, precision="highest"), axis=0)
        return vectors * (jnp.maximum(values, 0) + eps)[None] ** -0.25 @ vectors.T

    def init(x):
        return x, jnp.zeros((len(x), len(x)), x.dtype), jnp.zeros((len(x.T), len(x.T)), x.dtype)

    def update(i, g, slots):
        x, left, right = slots
        left, right = left + g @ g.T, right + g.T @ g
        return x - step_size * inverse_root(left) @ g @ inverse_root(right), left, right

    return init, update, kit.first_slot


# The Polar Express (Amsel et al., 2025): the best quintic for each of five steps.
# Use it as `minopt.muon(step_size, ns_coeffs=POLAR_EXPRESS)`.
QUINTICS = np.array(
    [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
)
# As a margin for rounding, each step divides its input by 1.01, and the first does so twice.
POLAR_EXPRESS = QUINTICS / (1.01 ** np.array([2, 1, 1, 1, 1]))[:, None] ** np.array([1, 3, 5])


@kit.optimizer(slots=("params", "m", "v"), roles={"m": "moment", "v": "exact"})
def normuon(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.95,
    b2: kit.Fraction = 0.95,
    coefficients=(3.4445, -4.775, 2.0315),
):
    """NorMuon (Li et al., 2025): Muon's step, shared out evenly among the neurons.

    This is the rule for one matrix. Use it as `minopt.per_matrix(normuon(...), axes, otherwise)`.
    """

    def init(x):
        return x, jnp.zeros_like(x), jnp.zeros(x.shape[1], x.dtype)

    def update(i, g, slots):
        x, m, v = slots
        m = ops.average(m, g, b1)
        u = ops.orthogonalize(ops.average(m, g, b1), coefficients=coefficients)
        v = ops.average(v, ops.square(u).mean(axis=0), b2)  # A column is a neuron.
        even = ops.ratio(u, ops.sqrt(v))
        # As in the authors' code, the step keeps the size that Muon's has.
        size = ops.ratio(ops.l2_norm(u), ops.l2_norm(even)) * max(1, x.shape[1] / x.shape[0]) ** 0.5
        return x - step_size * size * even, m, v

    return init, update, kit.first_slot


@kit.wrapper(elementwise=True)
def cautiously_decayed(inner, decay: kit.Number):
    """Cautious weight decay (Chen et al., 2025): only where the step does not lead away from 0.

    As for `minopt.decayed`, `decay` is usually `minopt.product(step_size, weight_decay)`.
    """

    def decayed(old, new):
        return new - jnp.where((old - new) * old >= 0, decay * old, 0)

    def update(i, grads, state, own):
        old = inner.params(state)
        state = inner.update(i, grads, state)
        return inner.set_params(state, jax.tree.map(decayed, old, inner.params(state))), own

    return lambda params: (inner.init(params), {}), update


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


def by_rank(params):
    return jax.tree.map(lambda x: x.ndim, params)


def main():
    training, held_out = digits()
    model, adam = Classifier(32), minopt.adam(1e-2)
    for name, opt in {
        "Cautious Adam": cautious(adam),
        "Polyak steps": polyak(minopt.given("loss")),
        "Langevin dynamics": langevin(0.3, temperature=1e-5),
        "Shampoo": minopt.partition({2: shampoo(0.3), 1: adam}, by_rank),
        "SAM within bounds": sharpness_aware(bounded(adam, -1.0, 1.0)),
    }.items():
        step, state = minopt.make_step(opt, model.loss), opt.init_fn(model.init(jax.random.key(0)))
        for i in range(1000):  # SAM needs each batch twice.
            _, state = step(i, state, *batch_at(i // 2, training))
        accuracy = model.accuracy(minopt.eval_params(state), *held_out)
        print(f"{name}, held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
