"""Trains with the weights, the optimizer's state and the batch split over four devices."""

import jax
from common import Classifier, batch_at, digits
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import minopt


def main():
    jax.config.update("jax_num_cpu_devices", 4)  # Stand-ins, where there is no accelerator.
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(AxisType.Auto,))
    by_rows, whole = (
        NamedSharding(mesh, PartitionSpec("devices")),
        NamedSharding(mesh, PartitionSpec()),
    )

    training, held_out = digits()
    model = Classifier(512, 512)
    params = model.init(jax.random.key(0))
    opt = minopt.clipped(minopt.adam(minopt.cosine_decay(3e-3, 400)), global_norm=1.0)

    # The state is made in place: no device ever holds all of it.
    param_shardings = jax.tree.map(lambda x: by_rows if x.ndim == 2 else whole, params)
    shardings = minopt.state_shardings(jax.eval_shape(opt.init_fn, params), param_shardings)
    state = jax.jit(opt.init_fn, out_shardings=shardings)(params)

    step = jax.jit(
        minopt.make_step(opt, model.loss), donate_argnums=1, out_shardings=(whole, shardings)
    )
    for i in range(400):
        loss, state = step(i, state, *jax.device_put(batch_at(i, training), by_rows))
        loss.block_until_ready()  # CPU devices share threads, and a long queue can starve them.

    arrays = jax.tree.leaves(state)
    share = sum(x.addressable_data(0).nbytes for x in arrays) / sum(x.nbytes for x in arrays)
    print(f"Each of {mesh.size} devices holds {share:.0%} of the state")
    print(f"Held-out accuracy: {model.accuracy(opt.params_fn(state), *held_out):.1%}")


if __name__ == "__main__":
    main()
