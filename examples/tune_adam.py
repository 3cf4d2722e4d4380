"""Tunes Adam's step size and betas on the digits, by gradient through 100 training steps."""

import jax
import jax.numpy as jnp
import numpy as np
from common import Classifier, digits, new_plot, save_plot
from tqdm import trange

import minopt
from minopt import meta

INNER_STEPS = 100


def settings(meta_params):
    """Any real meta-parameters give a valid Adam."""
    log_step_size, logits = meta_params
    b1, b2 = jax.nn.sigmoid(logits)
    return {"step_size": jnp.exp(log_step_size), "b1": b1, "b2": b2}


def adam(meta_params):
    return minopt.adam(**settings(meta_params))


def main():
    images, labels = map(jnp.asarray, digits()[0])
    model = Classifier(32)

    def problem(key):
        init_key, data_key = jax.random.split(key)
        batches = jax.random.randint(data_key, (INNER_STEPS, 64), 0, len(labels))
        return model.init(init_key), lambda p, i: model.loss(
            p, images[batches[i]], labels[batches[i]]
        )

    start = jnp.log(1e-3), jax.scipy.special.logit(jnp.array([0.9, 0.999]))
    objective = meta.build_metaobj(problem, adam, INNER_STEPS, lambda c: jnp.log(c[-20:].mean()))
    tuned, _ = meta.outer_loop(
        jax.random.key(0),
        start,
        objective,
        minopt.adam(minopt.cosine_decay(0.15, 150)),
        trange(150),
        batch_size=4,
        clip_value=1.0,
        mode="forward",  # Three meta-parameters cost three tangents, and no past states.
    )

    axes = new_plot(xlabel="step", ylabel="training loss, mean of 32 unseen runs", yscale="log")
    for name, meta_params in (("default", start), ("tuned", tuned)):
        curve = np.mean(
            meta.evaluate(adam(meta_params), problem, INNER_STEPS, jax.random.key(1), 32), 0
        )
        label = f"{name}: " + ", ".join(f"{k}={v:.6g}" for k, v in settings(meta_params).items())
        print(f"{label}; loss over the last 20 steps {curve[-20:].mean():.3f}")
        axes.plot(curve, label=label)
    save_plot(axes, "tune_adam.png")


if __name__ == "__main__":
    main()
