"""What moves or combines elements is refused in an elementwise rule, and on a shard."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, path
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import minopt
from minopt import kit

SGD = minopt.sgd(1.0)
IDS = np.array([[1], [0], [3], [2]])
GATHER = lax.GatherDimensionNumbers((1,), (0,), (0,))
SCATTER = lax.ScatterDimensionNumbers((1,), (0,), (0,))
WINDOW = (2, 2), (1, 1), "SAME"
DOT = ((1,), (0,)), ((), ())
GROUPS = np.array([4], "int32")
RAGGED = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])


def image(x):
    return x[None, None], jnp.ones((1, 1, 2, 2))


def each(module, names, *arguments):
    def call(name):
        return lambda x: getattr(module, name)(x, *arguments)

    return {name: call(name) for name in names.split() if hasattr(module, name)}


def on_bits(function):
    return lambda x: function(x > 0, [0])


def scatter(name):
    return lambda x: getattr(lax, name)(jnp.ones((4, 4)), IDS, x, SCATTER)


# Each is applied to a matrix of shape (4, 4).
MIXING = {
    **each(lax, "cumlogsumexp cummax cummin cumprod cumsum sort"),
    **each(lax, "reduce_max reduce_min reduce_prod reduce_sum rev", (0,)),
    **each(lax, "approx_max_k approx_min_k top_k", 2),
    **each(lax, "argmax argmin", 0, "int32"),
    **each(lax, "index_in_dim dynamic_index_in_dim", 1),
    **each(lax, "slice_in_dim dynamic_slice_in_dim", 1, 2),
    **each(lax, "slice dynamic_slice", (1, 1), (2, 2)),
    **each(lax, "transpose", (1, 0)),
    **each(lax, "tile split", (2, 2)),
    **each(lax, "unstack"),
    **each(lax.linalg, "cholesky eig eigh hessenberg lu qr schur svd tridiagonal"),
    **{name: on_bits(getattr(lax, name)) for name in ("reduce_and", "reduce_or", "reduce_xor")},
    **{f"scatter{x}": scatter(f"scatter{x}") for x in ("", "_add", "_max", "_min", "_mul", "_sub")},
    "scatter_apply": lambda x: x.at[0].apply(jnp.sin),
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x),
    "batch_matmul": lambda x: lax.batch_matmul(x, x),
    "concatenate": lambda x: lax.concatenate([x, x], 0),
    "conv": lambda x: lax.conv(*image(x), (1, 1), "SAME"),
    "conv_general_dilated": lambda x: lax.conv_general_dilated(*image(x), (1, 1), "SAME"),
    "custom_linear_solve": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda f, b: b),
    "dot": lambda x: lax.dot(x, x),
    "dot_general": lambda x: lax.dot_general(x, x, DOT),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, jnp.ones((1, 1)), (0, 0)),
    "fft": lambda x: lax.fft(x, "fft", (4,)),
    "gather": lambda x: lax.gather(x, IDS, GATHER, (1, 4)),
    "pad": lambda x: lax.pad(x, 0.0, [(1, -1, 0)] * 2),
    "ragged_dot": lambda x: lax.ragged_dot(x, jnp.ones((1, 4, 4)), GROUPS),
    "ragged_dot_general": lambda x: lax.ragged_dot_general(x, jnp.ones((1, 4, 4)), GROUPS, RAGGED),
    "reduce": lambda x: lax.reduce(x, 0.0, jnp.hypot, (0,)),
    "reduce_window": lambda x: lax.reduce_window(x, 0.0, lax.add, *WINDOW),
    "reduce_window_max": lambda x: lax.reduce_window(x, -np.inf, lax.max, *WINDOW),
    "reduce_window_min": lambda x: lax.reduce_window(x, np.inf, lax.min, *WINDOW),
    "reshape": lambda x: lax.reshape(x, (4, 4), (1, 0)),
    "scan": lambda x: lax.scan(lambda before, row: (row, before), x * 0 @ jnp.ones(4), x)[1],
    "map": lambda x: lax.map(jnp.sin, x),
    "cholesky_update": lambda x: lax.linalg.cholesky_update(x, jnp.ones(4)),
    "householder_product": lambda x: lax.linalg.householder_product(x, jnp.ones(4)),
    "symmetric_product": lambda x: lax.linalg.symmetric_product(x, x),
    "triangular_solve": lambda x: lax.linalg.triangular_solve(x, x),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(*jnp.ones((3, 4)), x),
    "roll": lambda x: jnp.roll(x, 1),
    "roll_by_an_array": lambda x: jnp.roll(x, jnp.array(1), 0),
    "first_row": lambda x: x - x[0],
    "all_pairs": lambda x: (x.ravel()[:, None] - x.ravel()[None]).sum(0),
    "in_a_branch": lambda x: lax.cond(True, jnp.flip, jnp.sin, x),
    "in_a_loop": lambda x: lax.while_loop(lambda x: False, jnp.flip, x),
}
# What is in `jax.lax` but mixes nothing, cannot be told to, or is written with those above.
OTHERS = {
    *("bitcast_convert_type", "broadcast", "broadcast_in_dim", "broadcast_like", "collapse"),
    *("broadcast_to_rank", "expand_dims", "squeeze", "stack", "reduce_precision", "full_like"),
    *("convert_element_type", "sort_key_val", "index_take", "conv_transpose", "scaled_dot"),
    *("conv_general_permutations", "conv_dimension_numbers", "dot_general_ext"),
    *("conv_with_general_padding", "conv_general_dilated_local", "conv_general_dilated_patches"),
    *("dynamic_update_index_in_dim", "dynamic_update_slice_in_dim", "padtype_to_pads"),
}


def rule_with(function):
    @kit.optimizer(elementwise=True, slots=("params",))
    def mixing():
        def update(i, g, x):
            function(g)
            return x - g

        return lambda x: x, update, lambda x: x

    return mixing()


def step(opt, x):
    return opt.params_fn(opt.update_fn(0, x, opt.init_fn(x)))


def on_shards(opt, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    return jax.shard_map(lambda x: step(opt, x), mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)


@pytest.mark.parametrize("name", MIXING)
def test_a_rule_that_says_elementwise_and_mixes_is_refused(name):
    with pytest.raises(TypeError, match="mixing is declared elementwise"):
        jax.eval_shape(lambda x: step(rule_with(MIXING[name]), x), jnp.ones((4, 4)))


@pytest.mark.parametrize("name", ["qr", "svd", "roll", "first_row", "transpose", "gather"])
def test_a_projection_that_mixes_a_shard_is_refused(name):
    opt = minopt.projected(SGD, lambda x: jax.tree.leaves(MIXING[name](x))[0])
    with pytest.raises(TypeError, match="projected would see only one shard"):
        jax.eval_shape(lambda x: on_shards(opt, x), jnp.ones((8, 4)))


@pytest.mark.parametrize("project", [lambda x: x - x[0], lambda x: jnp.roll(x, 1, 0)])
def test_a_shard_of_a_single_row_may_not_be_mixed_either(project):
    with pytest.raises(TypeError, match="projected would see only one shard"):
        jax.eval_shape(lambda x: on_shards(minopt.projected(SGD, project), x), jnp.ones((2, 4)))


def test_every_function_of_lax_with_axes_or_windows_has_been_considered():
    telling = {"axis", "axes", "dimension", "dimensions", "dimension_numbers", "window_strides"}
    telling |= {"permutation", "start_indices", "padding_config", "reps", "fft_type", "idxs"}
    unconsidered = []
    for name in set(dir(lax)) - MIXING.keys() - OTHERS:
        if inspect.isfunction(function := inspect.unwrap(getattr(lax, name))):
            arguments = inspect.signature(function).parameters.keys()
            is_for_shapes_or_devices = "shape" in name or "iota" in name or "axis_name" in arguments
            if arguments & telling and not is_for_shapes_or_devices:
                unconsidered.append(name)
    assert not unconsidered


NEW = Primitive("new_in_jax")
NEW.def_abstract_eval(lambda x: x)
KEEPING = {
    "a_new_primitive": NEW.bind,
    "features": lambda x: (jnp.stack([x, x * x], -1) @ jnp.ones((2, 3)))[..., 0],
    "one_of_a_stack": lambda x: jnp.stack([x, -x])[1],
    "an_added_axis": lambda x: x[..., None][..., 0],
    "a_table": lambda x: jnp.interp(x, jnp.arange(3.0), jnp.arange(3.0)),
    "a_constant_of_its_size": lambda x: x * jnp.arange(x.size)[0],
    "two_keys": lambda x: x * jax.random.normal(jax.random.split(jax.random.key(0))[1], x.shape),
    "a_polynomial": lambda x: jnp.polyval(jnp.ones(3), x),
}


@pytest.mark.parametrize("name", KEEPING)
def test_a_rule_that_keeps_its_elements_apart_is_accepted(name):
    for x in (jnp.ones(2), [jnp.ones(2), jnp.ones(1)]):
        got = jax.eval_shape(lambda x: step(rule_with(KEEPING[name]), x), x)
        assert jax.tree.map(jnp.shape, got) == jax.tree.map(jnp.shape, x)


def test_shards_in_a_shared_buffer_or_in_8_bits_may_be_projected_elementwise():
    x = [np.linspace(-1, 1, 2 * n, dtype="float32") for n in (2, 3, 8224)]
    inner = minopt.compact(minopt.sgd(0.5), moments=8)
    opt = minopt.projected(inner, lambda tree: jax.tree.map(jax.nn.relu, tree))
    assert_close(jax.jit(lambda x: on_shards(opt, x))(x), [np.maximum(a / 2, 0) for a in x])


def on_each(function, elementwise, kind):
    def change(tree):
        return jax.tree.map(function, tree)

    @kit.wrapper(elementwise=elementwise)
    def wrapper(inner):
        def update(i, grads, state, own):
            return inner.update(i, change(grads), state), own

        return lambda x: (inner.init(x), {}), update

    @kit.optimizer(whole_tree=True, elementwise=elementwise, slots=("params",))
    def rule():
        return lambda x: x, lambda i, g, x: jax.tree.map(jnp.subtract, x, change(g)), lambda x: x

    return wrapper(SGD) if kind == "wrapper" else rule()


@pytest.mark.parametrize("kind", ["wrapper", "rule"])
def test_an_elementwise_maker_on_trees_may_sum_a_shared_buffer_but_not_move_it(kind):
    params, grads = [np.zeros(2, "f")] * 2, [[np.array([1.0, 2.0]), np.array([3.0, 4.0])]]
    with pytest.raises(TypeError, match=f"{kind} is declared elementwise.*remove elementwise"):
        path(on_each(jnp.flip, True, kind), params, grads)
    assert_close(
        path(on_each(jnp.flip, False, kind), params, grads)[0], [-g[::-1] for g in grads[0]]
    )
    summed = path(
        on_each(lambda g: g / jnp.concatenate([g, 0 * g]).sum(), True, kind), params, grads
    )[0]
    assert_close(summed, [-g / 10 for g in grads[0]])
