"""The handwritten digits, and plotting, for the examples."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import stax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits


def digits(held_out: int = 360):
    """`(training, held_out)` pairs of 8×8 images and labels, from scikit-learn's copy of
    the UCI optical digits (E. Alpaydin and C. Kaynak)."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype("float32"), labels[order].astype("int32")
    return (images[held_out:], labels[held_out:]), (images[:held_out], labels[:held_out])


def batch_at(step: int, data, size: int = 64):
    """The batch depends on the step alone, so a resumed run sees the same ones."""
    rows = np.random.default_rng(step).integers(len(data[0]), size=size)
    return data[0][rows], data[1][rows]


class Classifier:
    """A stax network from 64 pixels to 10 classes."""

    def __init__(self, *widths: int):
        hidden = [layer for width in widths for layer in (stax.Dense(width), stax.Relu)]
        self._init, self.predict = stax.serial(*hidden, stax.Dense(10), stax.LogSoftmax)

    def init(self, key):
        return self._init(key, (-1, 64))[1]

    def loss(self, params, images, labels):
        log_probabilities = self.predict(params, images)
        return -jnp.mean(jnp.sum(log_probabilities * jax.nn.one_hot(labels, 10), axis=-1))

    def accuracy(self, params, images, labels) -> float:
        return float(jnp.mean(self.predict(params, images).argmax(-1) == labels))


def output(name: str) -> Path:
    """A path in the folder `out`."""
    Path("out").mkdir(exist_ok=True)
    return Path("out", name)


def new_plot(**settings):
    return Figure((7, 4), layout="constrained").add_subplot(**settings)


def save_plot(axes, name: str) -> None:
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
    axes.figure.savefig(output(name), dpi=120)
    print(f"Saved {output(name)}")
