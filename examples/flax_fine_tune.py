"""Fine-tunes a Flax NNX model on mirrored digits, over four devices, under `nnx.Optimizer`.

It trains the head, then unfreezes the body and keeps the moments. It evaluates the averaged
weights. At the end it resumes from an Orbax checkpoint, and compares with the run left alone.

Beyond the other examples' packages, it needs flax, optax and orbax-checkpoint.
"""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from common import batch_at, digits, new_plot, output, save_plot
from flax import nnx
from jax.sharding import AxisType

import minopt
from minopt.interop import get_state, set_state, to_optax

WIDTH, STEPS, EVALUATE_EVERY = 128, 400, 10
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh  # Its name in JAX 0.7.0.


class Model(nnx.Module):
    def __init__(self, width, rngs):
        by_rows = nnx.with_partitioning(nnx.initializers.he_normal(), ("devices", None))
        split = nnx.with_partitioning(nnx.initializers.zeros, ("devices",))
        self.embed = nnx.Linear(64, width, kernel_init=by_rows, bias_init=split, rngs=rngs)
        self.body = nnx.Linear(width, width, kernel_init=by_rows, bias_init=split, rngs=rngs)
        self.head = nnx.Linear(width, 10, kernel_init=by_rows, rngs=rngs)

    def __call__(self, images):
        return self.head(nnx.relu(self.body(nnx.relu(self.embed(images)))))


@nnx.jit(static_argnums=0)
def new_model(width):
    model = Model(width, nnx.Rngs(0))
    params = nnx.state(model)
    nnx.update(model, jax.lax.with_sharding_constraint(params, nnx.get_partition_spec(params)))
    return model


def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(model, optimizer, images, labels):
    optimizer.update(model, nnx.grad(loss)(model, images, labels))


def train(model, optimizer, data, start, end):
    for i in range(start, end):
        train_step(model, optimizer, *batch_at(i, data))
        # CPU devices share threads, and a long queue can starve them.
        jax.block_until_ready(optimizer.step[...])


def make_optimizer(body):
    """`body` is the body's label: "frozen" or "late"."""
    decays = minopt.by_path({"bias$": False}, default=True)
    rule = minopt.adamw(minopt.warmup(1e-2, 20), weight_decay=0.05, mask=decays)
    # Layers that join late have no moments yet, so they need a group of their own.
    groups = {"early": rule, "late": rule, "frozen": minopt.frozen()}
    labels = minopt.by_path({"^embed/": "frozen", "^body/": body, "^head/": "early"})
    return minopt.average_params(minopt.partition(groups, labels), 0.95)


def for_flax(opt, model):
    return nnx.Optimizer(model, to_optax(opt), wrt=nnx.Param)


def switch(old_opt, new_opt, model, optimizer):
    """An `nnx.Optimizer` for `new_opt`, with the moments, averages and step of `optimizer`."""
    state, i = get_state(old_opt, optimizer, model)
    new = for_flax(new_opt, model)
    like, _ = get_state(new_opt, new, model)
    return set_state(new, minopt.carry_over(state, like), i, model)


@nnx.jit(static_argnums=0)
def evaluate(opt, model, optimizer, images, labels):
    """The loss and the accuracy of the live weights, and of the averaged ones."""
    state, _ = get_state(opt, optimizer, model)
    averaged = nnx.merge(nnx.graphdef(model), minopt.eval_params(state))
    return {
        name: (loss(x, images, labels), (x(images).argmax(-1) == labels).mean())
        for name, x in {"live": model, "averaged": averaged}.items()
    }


def everything(model, optimizer):
    return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}


def fine_tune(model, training, held_out, steps, folder):
    """Returns the optimizer, and the held-out scores by step. It saves a checkpoint on the way."""
    opt = make_optimizer(body="frozen")
    optimizer, scores = for_flax(opt, model), {}
    for i in range(steps):
        if i == steps // 2:
            old_opt, opt = opt, make_optimizer(body="late")
            optimizer = switch(old_opt, opt, model, optimizer)
            state, step = get_state(opt, optimizer, model)
            print(minopt.summary(opt, step, state))
        if i == steps * 3 // 4:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(folder, everything(model, optimizer), force=True)
        train(model, optimizer, training, i, i + 1)
        if (i + 1) % EVALUATE_EVERY == 0:
            scores[i + 1] = jax.device_get(evaluate(opt, model, optimizer, *held_out))
    return optimizer, scores


def resume(width, training, steps, folder):
    """A new process would start here: the folder and the shapes are all that it needs."""
    model = new_model(width)
    optimizer = for_flax(make_optimizer(body="late"), model)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(folder, everything(model, optimizer))
    nnx.update(model, saved["model"])
    nnx.update(optimizer, saved["optimizer"])
    start = int(optimizer.step[...])
    print(f"Resuming at step {start}")
    train(model, optimizer, training, start, steps)
    return model, optimizer


def mirrored(images, labels):
    return images.reshape(-1, 8, 8)[..., ::-1].reshape(-1, 64), labels


def draw(scores, steps):
    axes = new_plot(xlabel="step", ylabel="held-out loss on mirrored digits", yscale="log")
    for name in ("live", "averaged"):
        axes.plot(list(scores), [x[name][0] for x in scores.values()], label=f"{name} weights")
    axes.axvline(steps // 2, color="tab:green", label="body unfrozen")
    axes.axvline(steps * 3 // 4, color="gray", linestyle=":", label="checkpoint")
    save_plot(axes, "flax_fine_tune.png")


def main():
    jax.config.update("jax_num_cpu_devices", 4)  # Stand-ins, where there is no accelerator.
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(AxisType.Auto,))
    upright, folder = digits(), output("flax_checkpoint").absolute()
    training, held_out = (mirrored(*part) for part in upright)
    with set_mesh(mesh):
        model = new_model(WIDTH)
        train(model, for_flax(minopt.adam(3e-3), model), upright[0], 0, 200)  # Pretraining.
        optimizer, scores = fine_tune(model, training, held_out, STEPS, folder)
        runs = everything(model, optimizer), everything(*resume(WIDTH, training, STEPS, folder))
    same = all(map(np.array_equal, *map(jax.tree.leaves, runs)))
    print("Same weights and state as the run left alone:", same)
    for step in (STEPS // 2, STEPS):
        accuracies = (f"{x:.1%} {name}" for name, (_, x) in scores[step].items())
        print(f"Held-out accuracy at step {step}: {', '.join(accuracies)}")
    draw(scores, STEPS)


if __name__ == "__main__":
    main()
