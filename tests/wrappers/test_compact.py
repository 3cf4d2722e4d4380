"""States in 16 and 8 bits. The matrix covers what every wrapper must do."""

import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import RULES, assert_close, assert_same_bits, heavy_ball, path, scan, set_mesh, train
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from platforms import pretending

import minopt
from minopt._numerics import coding, rounding

SHAPE = (130, 70)  # Large enough to be compacted, and no block size divides it.
ONES = jnp.ones(SHAPE, jnp.bfloat16)
each_width = pytest.mark.parametrize("bits", [16, 8])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def small(inner, bits, **options):
    return minopt.compact(inner, moments=bits, weights=16, **options)


@jax.jit
def round_trips(x):
    """For each width, `x` rounded at 400 ticks."""

    def one(bits, tick):
        seed = rounding.noise_seed(tick, even=bits == 8)
        noise = rounding.element_noise(x.shape, seed, rounding.noise_key("x"))
        return coding.decode_tree(coding.encode(x, bits, noise))

    return {bits: jax.vmap(lambda tick: one(bits, tick))(jnp.arange(400)) for bits in (16, 8)}  # noqa: B023


@each_width
@pytest.mark.parametrize("power", [1, 2], ids=["signed", "squares"])
def test_rounding_is_unbiased_and_gives_a_neighbour(bits, power):
    x = (np.sign(normal(3, 70)) * np.exp(normal(3, 70, seed=1))) ** power
    errors, gap = np.asarray(round_trips(x)[bits]) / x - 1, {16: 2**-7, 8: 2**-3}[bits]
    assert np.abs(errors).max() <= gap
    assert np.abs(errors.mean(0)).max() < 4 * gap / 2 / np.sqrt(400)
    assert abs(errors.mean()) < 4 * gap / 2 / np.sqrt(errors.size)


@each_width
def test_zeros_and_what_is_not_finite_stay_so_and_touch_no_neighbour(bits):
    x = np.full((3, 70), 0.75, "float32")
    x[0, :4], x[1], x[2, 67:] = [0, np.inf, np.nan, 2.0], 0, [-np.inf, -0.5, np.nan]
    np.testing.assert_array_equal(round_trips(x)[bits], np.broadcast_to(x, (400, 3, 70)))


@each_width
def test_a_second_moment_beside_far_larger_ones_is_never_zero_or_much_smaller(bits):
    x = np.broadcast_to(np.float32(10.0 ** np.linspace(-37, 37, 70))[::-1], (3, 70))
    assert np.all(np.asarray(round_trips(x)[bits]) >= 0.87 * x)


def test_tiny_steps_add_up_without_a_master_copy():
    opt = small(minopt.sgd(1e-5), 16)
    state = jax.lax.fori_loop(0, 1000, lambda i, s: opt.update_fn(i, ONES, s), opt.init_fn(ONES))
    assert opt.params_fn(state).astype(float).mean() == pytest.approx(0.99, abs=3e-4)


@each_width
@pytest.mark.sampled(1)
def test_a_second_moment_goes_on_decaying(bits):
    opt = small(minopt.adam(0.0), bits)
    state = minopt.set_slot(opt.init_fn(ONES), "v", ONES)
    state = jax.lax.fori_loop(0, 1000, lambda i, s: opt.update_fn(i, 0 * ONES, s), state)
    # In 8 bits, evenly spread noise keeps elements close, at the price of a slightly faster decay.
    ratios = np.asarray(minopt.get_slot(state, "v")) / 0.999**1000
    # In 16, a rare step rounds all elements the same way, which moves the mean by up to one code.
    deviation, mean = {16: (0.07, 2**-7), 8: (0.1, 0.08)}[bits]
    assert ratios.std() < deviation and abs(ratios.mean() - 1) < mean


def test_no_period_of_the_gradient_meets_the_same_noise_again():
    opt, ones = small(minopt.sgd(1e-3), 16), jnp.ones((128, 128), jnp.bfloat16)

    @jax.jit
    def run(period):
        def step(n, state):  # A step with no gradient would only advance the count.
            tick = {"roundings": n * period}
            state = jax.tree.map_with_path(lambda p, x: tick.get(p[-1].key, x), state)
            return opt.update_fn(0, ones, state)

        return opt.params_fn(jax.lax.fori_loop(0, 200, step, opt.init_fn(ones))).astype(float)

    for period in (1, 2, 89, 144, 256, 2584):
        x = np.asarray(run(period))
        assert x.std() < 0.03 and x.max() < 1 and x.mean() == pytest.approx(0.8, abs=3e-3)


@pytest.mark.parametrize("period", [1, 2, 3, 64, 144, 2584])
def test_evenly_spread_noise_is_at_no_period_worse_than_independent_noise(period):
    noise = np.asarray(rounding.step_noise(period * jnp.arange(200 * 400))).reshape(400, 200)
    counts = np.sum(noise < 0.3 * 2**32, axis=1)
    assert counts.mean() == pytest.approx(60, abs=1.5) and counts.std() < 1.15 * np.sqrt(200 * 0.21)


def test_a_float16_slot_decays_to_nothing():
    opt = minopt.adamw(1e-3, weight_decay=0, mu_dtype=jnp.float16)
    state = opt.update_fn(0, 0.01, opt.init_fn(0.0))
    state = jax.lax.fori_loop(1, 30_001, lambda i, s: opt.update_fn(i, 0.0, s), state)
    assert opt.params_fn(state) == pytest.approx(-0.006, abs=2e-4)


@each_width
@pytest.mark.parametrize("rule", ["adam", "adamax"])
@pytest.mark.sampled(1)
def test_no_step_is_much_larger_for_rare_rows_and_unequal_neighbours(rule, bits):
    sizes = 10.0 ** np.random.default_rng(0).integers(-6, 7, SHAPE)
    used = (
        np.random.default_rng(1).random((300, SHAPE[0], 1))
        < np.geomspace(0.01, 1, SHAPE[0])[:, None]
    )
    grads, opt = normal(300, *SHAPE) * used * sizes, RULES[rule](1.0)
    exact, rounded = (
        np.abs(np.diff(scan(o, jnp.zeros(SHAPE), grads)[1], axis=0))
        for o in (opt, minopt.compact(opt, moments=bits))
    )
    assert rounded.max() <= 1.1 * exact.max()
    # A tiny first moment that is lost cannot cancel the next gradient, as the exact one may.
    assert np.all(rounded.max(0) <= np.maximum(1.5 * exact.max(0), 0.6 * (rule == "adamax")))
    assert np.median((rounded.sum(0) / (exact.sum(0) + 1e-9))[sizes == 1e6]) == pytest.approx(
        1, abs=0.05
    )


@pytest.mark.parametrize("name", [*RULES, "bare", "wrapped"])
@pytest.mark.sampled(1)
def test_every_rule_follows_its_float32_self_in_fewer_bytes(name):
    others = {
        "bare": heavy_ball,
        "wrapped": lambda s: minopt.lookahead(minopt.trace(minopt.sgd(s), 0.5), 2),
    }
    opt, x, grads = (RULES | others)[name](0.1), 0 * ONES, normal(4, *SHAPE)
    opt = minopt.clipped(opt) if name == "bare" else opt  # A wrapper gives it a master copy.
    (full, want), (state, got) = (
        jax.jit(scan, static_argnums=0)(o, x, grads) for o in (opt, small(opt, 8))
    )
    got, want = np.asarray(got[-1], float), np.asarray(want[-1], float)
    assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want)
    assert size(state) < size(full) - 1.9 * x.size


def size(state):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


@pytest.mark.parametrize(("moments", "weights", "most"), [(16, 32, 8), (16, 16, 6), (8, 16, 4.2)])
@pytest.mark.sampled(2)
def test_resident_and_temporary_bytes_stay_within_their_limits(moments, weights, most):
    params = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((50257, 64), (64, 5027), (256, 256))]
    opt = minopt.compact(minopt.adamw(0.1), moments=moments, weights=weights)
    state, count = jax.eval_shape(opt.init_fn, params), size(params) / 2
    step = jax.jit(opt.update_fn, donate_argnums=2).lower(0, params, state).compile()
    assert size(state) / count < most + 0.001
    assert step.memory_analysis().temp_size_in_bytes / count < 0.5


@pytest.mark.parametrize("shape", [SHAPE, (130, 64), (1000, 9)], ids=str)
@pytest.mark.sampled(1)
def test_a_gpus_way_to_eight_bits_gives_the_same_state(shape):
    def run():
        opt, params = small(minopt.momentum(0.5, 0.5), 8), normal(*shape)  # Halving is exact.
        state = opt.init_fn(params)
        for i in range(3):
            state = opt.update_fn(i, normal(*shape, seed=i), state)
        return state

    wanted = run()
    with pretending("cuda"):
        assert_same_bits(run(), wanted)


def test_only_large_bfloat16_leaves_lose_their_master_copy():
    params = [ONES, ONES.astype("float16"), ONES.astype("float32"), ONES[:2]]
    weights = minopt.get_slot(small(minopt.adam(0.1), 8).init_fn(params), "params")
    assert [x.dtype.name for x in weights] == ["bfloat16", "float32", "float32", "float32"]


def test_eight_bits_refuse_an_explicit_mesh_that_cuts_blocks():
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(np.ones((64, 4 * 70), "float32"), P(None, "d"))
        with pytest.raises(ValueError, match="whole blocks of 32.*moments=16"):
            jax.eval_shape(small(minopt.adam(0.1), 8).init_fn, x)


@pytest.mark.parametrize(("columns", "spec"), [(256, P(None, "d")), (170, P("d"))])
@pytest.mark.sampled(1)
def test_eight_bits_run_on_an_explicit_mesh(columns, spec):
    opt, x = small(minopt.adamw(0.01), 8), jnp.asarray(normal(64, columns), jnp.bfloat16)
    want = opt.params_fn(opt.update_fn(1, x, opt.update_fn(0, x, opt.init_fn(x))))
    with set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(x, spec)
        got = opt.params_fn(opt.update_fn(1, x, opt.update_fn(0, x, jax.jit(opt.init_fn)(x))))
        assert jax.typeof(got) == jax.typeof(x)
    assert_same_bits(got, want)


@each_width
@pytest.mark.sampled(1)
def test_a_run_repeats_and_resumes_bit_for_bit(bits, tmp_path):
    opt = small(minopt.adamw(0.01), bits)
    middle, end = train(opt, ONES, 2), train(opt, ONES, 4)
    minopt.save(tmp_path / "run", middle, 2)
    assert (tmp_path / "run").stat().st_size < size(middle) + 3000
    loaded, _ = minopt.load(tmp_path / "run", jax.eval_shape(opt.init_fn, ONES))
    for state in (loaded, pickle.loads(pickle.dumps(middle))):
        assert_same_bits(train(opt, ONES, 4, state, 2), end)
    assert train(small(minopt.adamw(0.01), bits, seed=1), ONES, 4) != end


@each_width
def test_carry_over_converts_between_widths(bits):
    full, opt = minopt.adam(0.01), small(minopt.adam(0.01), bits)
    old = train(full, ONES, 2)
    state = minopt.carry_over(old, opt.init_fn(full.params_fn(old)))
    back = minopt.carry_over(state, full.init_fn(opt.params_fn(state)))
    assert_same_bits(minopt.get_slot(back, "v"), minopt.get_slot(state, "v"))
    np.testing.assert_allclose(
        minopt.get_slot(back, "v"), minopt.get_slot(old, "v"), 2.0 ** (-bits / 2)
    )


def final_loss(make, step_size):
    def loss(x, i):
        return jnp.mean((x - normal(*SHAPE)) ** 2)

    return minopt.meta.unroll_scan(jnp.zeros(SHAPE), loss, make(minopt.adam(step_size)), 6)[1][-1]


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.sampled(1)
def test_derivatives_pass_through_16_bits(derivative):
    slopes = [derivative(final_loss, 1)(make, 0.2) for make in (minopt.compact, minopt.unfused)]
    assert_close(*slopes, 0.01)


def test_a_derivative_through_8_bits_is_refused():
    with pytest.raises(TypeError, match="8-bit moments cannot hold a derivative"):
        jax.eval_shape(jax.grad(lambda s: final_loss(lambda o: small(o, 8), s)), 0.2)


@each_width
@pytest.mark.parametrize("spec", [P("d"), P(None, "d")], ids=["rows", "columns"])
@pytest.mark.sampled(1)
def test_codes_shard_with_their_leaf_and_need_no_collective(bits, spec):
    opt, x = small(minopt.adamw(0.01), bits), jnp.asarray(normal(128, 128), jnp.bfloat16)
    sharding = NamedSharding(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)), spec)
    placement = minopt.state_shardings(jax.eval_shape(opt.init_fn, x), sharding)
    arguments = 0, jax.device_put(x, sharding), jax.jit(opt.init_fn, out_shardings=placement)(x)
    step = jax.jit(opt.update_fn).lower(*arguments).compile()
    assert not re.search("all-(gather|reduce|to-all)|collective-", step.as_text())
    state = step(*arguments)
    assert size([a.addressable_data(0) for a in jax.tree.leaves(state)]) < 0.251 * size(state)
    assert_same_bits(state, opt.update_fn(0, x, opt.init_fn(x)))


@pytest.mark.parametrize("options", [{"moments": 4}, {"weights": 8}, {"seed": -1}, {"seed": 0.5}])
def test_compact_names_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        minopt.compact(minopt.sgd(0.1), **options)


def test_whole_numbers_may_have_a_point():
    assert repr(small(minopt.sgd(0.1), 8.0, seed=1.0)) == repr(small(minopt.sgd(0.1), 8, seed=1))


def test_a_state_of_other_widths_is_refused():
    with pytest.raises(TypeError, match="other widths.*carry_over"):
        train(small(minopt.adam(0.1), 8), ONES, 1, small(minopt.adam(0.1), 16).init_fn(ONES))


def test_compact_around_guarded_needs_no_wide_copy_and_takes_the_same_steps():
    params = jnp.ones((512, 512), "bfloat16")
    opt, plain = (
        minopt.compact(x, weights=16) for x in (minopt.guarded(minopt.adam(0.1)), minopt.adam(0.1))
    )
    state = opt.init_fn(params)
    compiled = jax.jit(opt.update_fn, donate_argnums=2).lower(0, params, state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params.size
    state = opt.update_fn(1, params * jnp.nan, opt.update_fn(0, params, state))
    assert_same_bits(
        opt.params_fn(state), plain.params_fn(plain.update_fn(0, params, plain.init_fn(params)))
    )


def test_monitored_refuses_16_bit_weights_that_make_its_update_norm_noise():
    rule, x = minopt.adam(1e-6), jnp.ones(9000, jnp.bfloat16)
    with pytest.raises(TypeError, match="put compact outside monitored"):
        path(minopt.monitored(minopt.compact(rule, weights=16)), x, [x])
    opt = minopt.compact(minopt.monitored(rule), weights=16)
    with warnings.catch_warnings(action="error"):
        state = opt.update_fn(0, x, opt.init_fn(x))
    assert minopt.counters(state)["update_norm"] == pytest.approx(1e-6 * 9000**0.5, rel=0.05)
