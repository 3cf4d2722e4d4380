"""Four ideas from papers, each in a few lines of the kit, and each trained on the digits."""

import jax
import jax.numpy as jnp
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
        size = jnp.abs(gram).sum() + eps  # On a TPU, eigh never returns from a NaN or an overflow.
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(gram / size))
        return vectors * (jnp.maximum(values, 0) * size + eps)[None] ** -0.25 @ vectors.T

    def init(x):
        return x, jnp.zeros((len(x), len(x)), x.dtype), jnp.zeros((len(x.T), len(x.T)), x.dtype)

    def update(i, g, slots):
        x, left, right = slots
        left, right = left + g @ g.T, right + g.T @ g
        return x - step_size * inverse_root(left) @ g @ inverse_root(right), left, right

    return init, update, kit.first_slot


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
    }.items():
        step, state = minopt.make_step(opt, model.loss), opt.init_fn(model.init(jax.random.key(0)))
        for i in range(500):
            _, state = step(i, state, *batch_at(i, training))
        print(f"{name}, held-out accuracy: {model.accuracy(opt.params_fn(state), *held_out):.1%}")


if __name__ == "__main__":
    main()
