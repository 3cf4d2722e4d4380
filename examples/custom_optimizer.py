"""Writes a rule on one array, and gets pytrees, jit, dtypes and wrappers with it."""

import jax
import jax.numpy as jnp
from common import Classifier, batch_at, digits

import minopt
from minopt import kit


# The annotations say what each argument may be. Both may be schedules, and beta has a range.
@kit.optimizer(elementwise=True, slots=("params", "m"))
def signum(step_size: kit.Rate, beta: kit.Fraction = 0.9):
    """Steps along the sign of the momentum."""

    def init(x):
        return x, jnp.zeros_like(x)

    def update(i, g, slots):
        x, m = slots
        m = beta * m + (1 - beta) * g
        return x - step_size * jnp.sign(m), m

    def get_params(slots):
        return slots[0]

    return init, update, get_params


def main():
    training, held_out = digits()
    model = Classifier(64)
    opt = minopt.lookahead(signum(minopt.cosine_decay(5e-3, 1000)))
    step = minopt.make_step(opt, model.loss)
    state = opt.init_fn(model.init(jax.random.key(0)))
    for i in range(1000):
        _, state = step(i, state, *batch_at(i, training))
    print("Slots:", minopt.slot_names(state))
    print(f"Held-out accuracy: {model.accuracy(minopt.eval_params(state), *held_out):.1%}")


if __name__ == "__main__":
    main()
