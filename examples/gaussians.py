"""Fits a photograph with 2-D Gaussians, which are pruned and cloned as they train.

Each Gaussian is one row of every parameter, and Adam's moments follow the rows through each edit.
The photograph is scikit-learn's "china.jpg", by danielbuechele (CC BY 2.0).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from common import output
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from tqdm import trange

import minopt

# The number of Gaussians in each round of training. Edits come between the rounds.
COUNTS, ROUND_STEPS, BATCH = (200, 320, 500, 800, 1200), 400, 1024
STEP_SIZES = {"center": 4e-3, "log_scale": 4e-2, "angle": 5e-2, "color": 1e-2}


def photograph(shrink):
    """The pixels' positions, from -1 to 1 across, and their colors, averaged over squares."""
    image = load_sample_image("china.jpg") / 255
    height, width = image.shape[0] // shrink, image.shape[1] // shrink
    squares = image[: height * shrink, : width * shrink].reshape(height, shrink, width, shrink, 3)
    positions = (2 * np.stack(np.mgrid[:height, :width][::-1], -1) + 1 - [width, height]) / width
    return positions.astype("float32"), squares.mean((1, 3)).astype("float32")


def init(count, positions):
    rng = np.random.default_rng(0)
    params = {
        "center": rng.uniform(positions[0, 0], positions[-1, -1], (count, 2)),
        "log_scale": np.log(rng.uniform(0.7, 1.3, (count, 2)) / count**0.5),
        "angle": rng.uniform(0, np.pi, count),
        "color": np.zeros((count, 3)),
    }
    return {name: x.astype("float32") for name, x in params.items()}


def directions(params):
    """Each Gaussian's two axes, as unit vectors."""
    cos, sin = jnp.cos(params["angle"]), jnp.sin(params["angle"])
    return jnp.stack([jnp.stack([cos, sin], -1), jnp.stack([-sin, cos], -1)], 1)


def render(params, positions):
    """The color at each position: gray, plus the sum of the Gaussians."""
    axes = directions(params) * jnp.exp(-params["log_scale"])[..., None]
    axes = jnp.concatenate([axes, -(axes * params["center"][:, None]).sum(-1, keepdims=True)], -1)
    # A squared distance is a quadratic form in (x, y, 1), so one product gives all of them.
    forms = (axes[..., None] * axes[..., None, :]).sum(1).reshape(-1, 9)
    points = jnp.concatenate([positions, jnp.ones_like(positions[..., :1])], -1)
    terms = (points[..., None] * points[..., None, :]).reshape(*points.shape[:-1], 9)
    distances = jnp.matmul(terms, forms.T, precision="highest")
    return 0.5 + jnp.exp(-0.5 * jnp.clip(distances, 0, 50)) @ params["color"]


def loss(params, positions, colors):
    return jnp.mean((render(params, positions) - colors) ** 2)


def prune_and_clone(params, strain, count):
    """`count` Gaussians, and for each the row that it came from.

    The faintest tenth goes. Of the others, those with the most `strain` become two.
    """
    ink = jnp.abs(params["color"]).sum(1) * jnp.exp(params["log_scale"].sum(1))
    kept = jnp.argsort(ink)[len(ink) // 10 :]
    kept, clones = kept[jnp.argsort(-strain[kept])], count - len(kept)
    ids = jnp.concatenate([kept, kept[:clones]])
    new = jax.tree.map(lambda x: x[ids], params)

    # The two of a pair move apart along their long axis, and each is half as long.
    side = jnp.zeros((count, 1)).at[:clones].set(1).at[len(kept) :].set(-1)
    long = side * jax.nn.one_hot(new["log_scale"].argmax(1), 2)
    shift = (directions(new) * (long * jnp.exp(new["log_scale"]))[..., None]).sum(1)
    log_scale = new["log_scale"] - jnp.log(2) * jnp.abs(long)
    return new | {"center": new["center"] + 0.7 * shift, "log_scale": log_scale}, ids


def make_optimizer(steps):
    step_sizes = minopt.per_leaf(minopt.by_path(STEP_SIZES))
    return minopt.adam(minopt.product(minopt.cosine_decay(1.0, steps), step_sizes), b2=0.99)


@functools.partial(jax.jit, static_argnames=("opt", "count"))
def edit(opt, state, count):
    """The state with `count` Gaussians. Each new length compiles, so all of it is under one jit."""
    # Adam already knows which Gaussians have had large gradients.
    strain = minopt.get_slot(state, "v")["log_scale"].sum(1)
    params, ids = prune_and_clone(opt.params_fn(state), strain, count)
    return minopt.carry_over(state, opt.init_fn(params), take=ids)


def fit(positions, colors, counts, round_steps):
    """The Gaussians, and the loss at each step."""
    steps = len(counts) * round_steps
    opt = make_optimizer(steps)
    step, state = minopt.make_step(opt, loss), opt.init_fn(init(counts[0], positions))
    positions, colors = positions.reshape(-1, 2), colors.reshape(-1, 3)
    rng, losses = np.random.default_rng(0), []
    for i in trange(steps):
        if i and i % round_steps == 0:
            state = edit(opt, state, counts[i // round_steps])
        pixels = rng.integers(len(colors), size=BATCH)
        value, state = step(i, state, positions[pixels], colors[pixels])
        losses.append(float(value))
    return opt.params_fn(state), losses


def draw(colors, fitted, losses, counts):
    figure = Figure((10, 6.5), layout="constrained")
    panels = figure.subplot_mosaic("ab;cc", height_ratios=(4, 3))
    for name, image, title in ("a", colors, "photograph"), ("b", fitted, f"{counts[-1]} Gaussians"):
        panels[name].imshow(np.clip(image, 0, 1))
        panels[name].set(title=title, xticks=[], yticks=[])
    left, right = panels["c"], panels["c"].twinx()
    left.plot(losses, linewidth=0.7)
    left.set(xlabel="step", yscale="log")
    left.set_ylabel("mean squared error", color="tab:blue")
    right.stairs(counts, np.linspace(0, len(losses), len(counts) + 1), baseline=None, color="C1")
    right.set_ylabel("Gaussians", color="C1")
    figure.savefig(output("gaussians.png"), dpi=120)
    print(f"Saved {output('gaussians.png')}")


def main():
    positions, colors = photograph(shrink=4)
    params, losses = fit(positions, colors, COUNTS, ROUND_STEPS)
    fitted = jax.jit(render)(params, positions)
    decibels = -10 * np.log10(np.mean((fitted - colors) ** 2))
    print(f"{COUNTS[0]} Gaussians grew to {len(params['color'])}. PSNR: {decibels:.1f} dB")
    draw(colors, fitted, losses, COUNTS)


if __name__ == "__main__":
    main()
