import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, small_tree
from jax.example_libraries import optimizers
from jax.sharding import PartitionSpec as P
from platforms import pretending

import minopt

SCALES = [
    (1e20, "float32"),
    (100, "float16"),
    (1e-30, "float32"),
    (1e-17, "float32"),
    (1e3, "bfloat16"),
]


@pytest.fixture(scope="module", params=["cpu", "cuda"], autouse=True)
def platform(request):
    """Every test runs on both paths. A TPU's is the GPU's."""
    with pretending(request.param):
        yield


@pytest.mark.parametrize(("scale", "dtype"), SCALES)
@pytest.mark.sampled(4)
def test_a_norm_neither_overflows_nor_underflows(scale, dtype):
    x = jnp.array([3 * scale, 4 * scale], dtype)
    exact = np.linalg.norm(np.asarray(x, float))
    assert_close(minopt.l2_norm(x) / exact, 1, 1e-6)
    assert_close(jax.grad(minopt.l2_norm)(x), np.array([0.6, 0.8]), 1e-2)
    limit = min(1, scale)
    clipped = minopt.clip_grads([x], limit)[0]
    assert clipped.dtype == dtype
    assert_close(np.asarray(clipped, float) / limit, np.array([0.6, 0.8]), 1e-2)


def test_clip_grads_clips_even_when_the_norm_itself_overflows():
    assert_close(minopt.clip_grads(jnp.full(4, 3e38), 1.0), np.full(4, 0.5))


def test_norms_keep_the_range_and_digits_of_float64(x64):
    assert_close(minopt.l2_norm([3e200, 4e200, jnp.float32(1)]) / 5e200, 1, 1e-14)
    assert minopt.clip_grads([3.0, jnp.float32(4)], 1)[1].dtype == jnp.float32


@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.sampled(2)
def test_norms_and_their_derivatives_follow_jax(limit):
    def score(module):
        def function(tree):
            return module.clip_grads(tree, limit)["w"].sum() + module.l2_norm(tree)

        return jax.jit(jax.value_and_grad(function))(small_tree())

    assert_close(score(minopt), score(optimizers))


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.sampled(2)
def test_zero_is_an_ordinary_input(derivative):
    assert derivative(lambda x: minopt.clip_grads(x, 1.0))(0.0) == 1
    assert derivative(lambda x: minopt.clip_grads(x, np.inf))(2.0) == 1
    assert derivative(minopt.l2_norm)(0.0) == 0
    assert minopt.clip_grads([0.0], 0) == [0] == minopt.clip_grads([2.0], 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_stays_so(bad):
    g = jnp.array([bad, 1])
    assert not np.isfinite(minopt.clip_grads(g, 1)).all()
    opt = minopt.accumulate(minopt.sgd(1.0), 1, skip=minopt.skip_not_finite)
    opt = minopt.clipped(opt, value=1, leaf_norm=1, global_norm=1)
    assert minopt.counters(opt.update_fn(0, g, opt.init_fn(jnp.zeros(2))))["should_skip"]


def test_norms_take_empty_complex_and_integer_leaves():
    assert minopt.l2_norm({}) == 0 and minopt.clip_grads({}, 1) == {}
    assert minopt.l2_norm([3 + 4j, jnp.zeros(0)]) == 5 == minopt.l2_norm([3, 4])
    grads = jax.grad(lambda p: 2 * p[0], allow_int=True)((1.0, 7))
    assert minopt.l2_norm(grads) == 2 and minopt.clip_grads(grads, 1)[0] == 1


def test_each_row_of_a_batch_has_its_own_scale():
    rows = jnp.array([[3e20, 4e20], [3, 4], [3e-30, 4e-30]])
    assert_close(jax.vmap(minopt.l2_norm)(rows) / np.array([5e20, 5, 5e-30]), np.ones(3))


def test_a_norm_is_right_for_elements_and_leaves_of_every_size():
    """Sizes a factor of 2 apart, so that some lie either side of each change of scale."""
    sizes = 2.0 ** np.arange(-120, 126)
    rows = np.float32(sizes[:, None] * [0.7, 1.5, 1e-3])
    exact = np.sqrt((rows.astype(float) ** 2).sum(1) + 1e-60)
    norms = jax.vmap(lambda row: minopt.l2_norm([row[:2], row[2], jnp.float32(1e-30)]))(rows)
    assert_close(np.asarray(norms) / exact, np.ones(len(sizes)), 1e-6)
    assert_close(minopt.l2_norm(jnp.complex64(3e30 + 4e30j)) / 5e30, 1, 1e-6)


def test_a_nan_beside_any_size_makes_the_norm_nan():
    rows = jnp.array([[np.nan, size] for size in (0, 1e-30, 1, 1e30)])
    assert np.isnan(jax.vmap(minopt.l2_norm)(rows)).all()


@pytest.mark.parametrize("limit", [1.0, 1e30])
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e20, 3e38])
def test_clip_grads_computes_no_infinity_on_the_way(size, limit):
    x = jnp.full(4, size, "float32")
    with jax.disable_jit(), jax.debug_infs(), jax.debug_nans():
        clipped = minopt.clip_grads(x, limit)
    np.testing.assert_allclose(clipped, min(size, limit / 2), rtol=1e-6)


def test_shards_agree_on_the_scale():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    norm = jax.shard_map(
        lambda *leaves: minopt.l2_norm(leaves, "d"),
        mesh=mesh,
        in_specs=(P("d"), P()),
        out_specs=P(),
    )
    assert_close(jax.jit(norm)(jnp.array([3e20, 1e-30]), jnp.array(4e20)) / 5e20, 1)


def test_a_skip_test_on_a_mesh_takes_one_all_reduce():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
    opt, params = (
        minopt.guarded(minopt.sgd(1.0)),
        [jax.device_put(jnp.ones((128, 128)), sharding)] * 3,
    )
    total = jax.jit(lambda leaves: sum(x.sum() for x in leaves)).lower(params).compile()
    if total.as_text().count(" all-reduce(") > 1:
        pytest.skip("this JAX joins no all-reduces on a CPU, even without minopt")
    text = jax.jit(opt.update_fn).lower(0, params, opt.init_fn(params)).compile().as_text()
    assert text.count(" all-reduce(") == 1 and " all-gather(" not in text


@pytest.mark.parametrize(
    "wrap", [minopt.guarded, minopt.monitored, lambda opt: minopt.clipped(opt, global_norm=1.0)]
)
@pytest.mark.sampled(2)
def test_no_wrapper_makes_a_step_compute_the_gradients_of_a_frozen_base(wrap):
    opt = minopt.partition({"base": minopt.frozen(), "lora": minopt.adam(0.1)}, ["base", "lora"])
    params = [jnp.ones((256, 256)), jnp.ones(256)]

    def flops(opt):
        step = minopt.make_step(opt, lambda p, x: jnp.tanh((x * p[1]) @ p[0]).sum())
        return step.lower(0, opt.init_fn(params), params[0]).compile().cost_analysis()["flops"]

    assert flops(wrap(opt)) < 1.05 * flops(opt)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_monitored_measures_long_and_short_rows_at_any_scale(scale):
    rng, shapes = np.random.default_rng(0), [(70, 128), (2800, 3), (), (5,)]
    params, grads = ([np.float32(scale * rng.normal(size=s)) for s in shapes] for _ in range(2))
    opt = minopt.monitored(minopt.sgd(0.5))
    counters = minopt.counters(opt.update_fn(0, grads, opt.init_fn(params)))
    x, g = (np.concatenate([np.ravel(x) for x in tree]).astype(float) for tree in (params, grads))
    for name, vector in {"grad_norm": g, "update_norm": g / 2, "param_norm": x - g / 2}.items():
        assert counters[name] == pytest.approx(np.linalg.norm(vector), rel=1e-4, abs=0), name


@minopt.kit.wrapper(elementwise=True)
def with_weight_norm(inner):
    def update(i, grads, state, own):
        return inner.update(i, grads, state), {"norm": inner.norm(state)}

    return lambda params: (inner.init(params), {"norm": 0.0}), update


@pytest.mark.parametrize("wrap", [with_weight_norm, minopt.monitored])
def test_norms_on_a_mesh_all_reduce_only_by_sums(wrap):
    """A GPU's compiler aborts the process at an all-reduce by `hypot`."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    params = jax.device_put(jnp.ones((100, 256)), jax.NamedSharding(mesh, P(None, "d")))
    opt = wrap(minopt.sgd(0.0))
    state = opt.init_fn(params)
    update = jax.jit(opt.update_fn).lower(0, params, state).compile()
    text = update.as_text()
    for name in re.findall(r" all-reduce\(.*to_apply=(%[\w.-]+)", text):
        [body] = re.findall(rf"^{re.escape(name)} \(.*?^\}}", text, re.M | re.S)
        assert set(re.findall(r" = \S+ ([a-z-]+)\(", body)) == {"parameter", "add"}
    counters = minopt.counters(update(0, params, state))
    assert_close(counters.get("norm", counters.get("param_norm")), 160.0)
