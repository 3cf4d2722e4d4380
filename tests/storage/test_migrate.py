"""What a release stored through other libraries opens, and goes on as it would have."""

import itertools
import json
import pickle
import sys
import zipfile
from pathlib import Path

import changelog
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_same_bits, each_optimizer, mixed_tree, train
from golden_trees import CASES, NAMES, final_weights, ocp, run_of, serialization

import minopt
from minopt.interop import set_state, to_optax


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    for release in NAMES:
        with zipfile.ZipFile(Path(__file__).with_name("golden") / release / "trees.zip") as archive:
            archive.extractall(folder / release)
    return folder


@pytest.fixture
def golden(releases):
    """The trees from before the counts."""
    return releases / "v2-additions"


def without_a_target(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return changelog.functions().restore_as_stored(checkpointer, folder)


@pytest.mark.parametrize(("release", "name"), [(x, name) for x in NAMES for name in NAMES[x]])
@pytest.mark.sampled(6)
def test_a_stored_tree_goes_on_as_in_the_release(releases, release, name):
    (case, run), folder = run_of(name, release), releases / release / name
    like = run.fresh()
    states = [minopt.migrate(jax.eval_shape(run.fresh), without_a_target(folder / "orbax"))]
    if (file := folder / "msgpack").exists():
        states.append(minopt.migrate(like, serialization.msgpack_restore(file.read_bytes())))
    if (file := folder / "state_dict").exists():
        states.append(minopt.load_state_dict(like, pickle.loads(file.read_bytes())))
    if (file := folder / "checkpoint.npz").exists():
        states.append(minopt.load(file, like)[0])
    if (file := folder / "pickle").exists():
        stored = pickle.loads(file.read_bytes())
        if hasattr(like, "opt_state"):
            states.append(states[0].replace(opt_state=minopt.migrate(like.opt_state, stored)))
        else:
            states.append(minopt.migrate(like, stored))
    want = json.loads((folder / "end.json").read_text())
    for state in states:
        assert jax.tree.structure(state) == jax.tree.structure(like)
        for x, y in zip(final_weights(case, run, state), want, strict=True):
            np.testing.assert_allclose(x, y, 1e-5, 1e-5)


@pytest.mark.parametrize("name", NAMES["v3"])
def test_a_tree_of_the_last_release_needs_no_migration(releases, name):
    like, folder = run_of(name, "v3")[1].fresh(), releases / "v3" / name / "orbax"
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder, like)
    assert_same_bits(restored, minopt.migrate(like, without_a_target(folder)))


def test_a_state_that_gained_no_count_needs_no_migration(golden):
    case, run = run_of("state-momentum")
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(golden / "state-momentum/orbax", run.fresh())
    want = json.loads((golden / "state-momentum/end.json").read_text())
    np.testing.assert_allclose(final_weights(case, run, state)[-1], want[-1], 1e-5)


def test_old_dicts_that_reach_an_update_get_an_error_that_names_migrate(golden):
    case, run = run_of("like_params-adam")
    stored = pickle.loads((golden / "like_params-adam/pickle").read_bytes())
    with pytest.raises(TypeError, match=r"minopt\.migrate"):
        final_weights(case, run, run.fresh().replace(opt_state=stored))


def test_todays_tree_comes_back_whole_with_the_shardings_of_like(tmp_path):
    opt = minopt.guarded(minopt.lookahead(minopt.adam(0.1)))
    params = mixed_tree() | {"large": jnp.ones((4, 4000))}
    del params["empty"]  # Orbax takes none.
    state = train(opt, params, 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        stored = checkpointer.restore(tmp_path / "run")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    specs = dict.fromkeys(params, jax.P()) | {"large": jax.P("d")}
    placement = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    shardings = minopt.state_shardings(state, placement)
    migrated = minopt.migrate(
        jax.jit(opt.init_fn, out_shardings=shardings).eval_shape(params), stored
    )
    assert_same_bits(migrated, state)
    assert minopt.get_slot(migrated, "v")["large"].sharding.spec == jax.P("d")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (minopt.adamax(0.1), "missing: .*/u/.*\n  unexpected: .*/v/"),
        (minopt.guarded(minopt.adam(0.1)), "missing: .*gradient_step"),
        (minopt.adamw(0.1, mu_dtype="bfloat16"), "is float32.*expected bfloat16"),
    ],
)
def test_nothing_is_lost_or_cast_silently(golden, other, message):
    like = other.init_fn(run_of("state-adam")[0].params())
    with pytest.raises(ValueError, match=message):
        minopt.migrate(like, without_a_target(golden / "state-adam/orbax"))


def test_restarted_is_gone_but_a_config_that_names_it_opens():
    with pytest.raises(TypeError, match="write opt in place of restarted"):
        minopt.restarted(minopt.adam(0.1))
    inner = {"name": "sgd", "args": {"step_size": 0.1}}
    assert minopt.from_config({"name": "restarted", "args": {"inner": inner}}) == minopt.sgd(0.1)


def test_a_leaf_may_be_named_like_what_is_gone():
    opt, params = minopt.adam(0.1), {"a/restarted/b": 1.0, "counters/age": 2.0, "age": 1}
    state = train(opt, params, 1)
    assert_same_bits(minopt.load_state_dict(opt.init_fn(params), minopt.state_dict(state)), state)
    tx = minopt.interop.to_optax(opt)
    like = {"counters": {"age": 1}, "opt": tx.init({"counters": {"update_count": 1.0}})}
    assert_same_bits(minopt.migrate(like, like), like)


@pytest.mark.parametrize("name", [f"to_optax-{name}" for name in CASES["v2-additions"]])
@pytest.mark.sampled(3)
def test_the_old_default_of_to_optax_becomes_the_new_one(golden, name):
    (case, run), folder = run_of(name.replace("to_optax", "like_params")), golden / name
    like, stored = run.fresh(), pickle.loads((folder / "pickle").read_bytes())
    state = minopt.migrate(like, without_a_target(folder / "orbax"))
    want = json.loads((folder / "end.json").read_text())
    for opt_state in (state.opt_state, minopt.migrate(like.opt_state, stored)):
        got = final_weights(case, run, state.replace(opt_state=opt_state))
        for x, y in zip(got, want, strict=True):
            np.testing.assert_allclose(x, y, 1e-5, 1e-5)


@each_optimizer
@pytest.mark.sampled(1)
def test_any_state_of_the_old_default_of_to_optax_migrates(name):
    opt, params = ALL[name](0.1), jax.tree.map(jnp.asarray, mixed_tree())
    params |= {"large": jnp.ones((3, 3000), "bfloat16")}
    state, tx = train(opt, params, 1), to_optax(opt)
    old = set_state(to_optax(opt, like_params=False).init(params), state, 1)
    assert_same_bits(minopt.migrate(tx.init(params), old), set_state(tx.init(params), state, 1))


def test_many_large_leaves_of_the_old_default_take_work_in_proportion():
    def work(leaves):
        params, opt = [np.zeros(8193, "float32")] * leaves, minopt.momentum(0.1, 0.9)
        forms = (to_optax(opt, like_params=flag) for flag in (True, False))
        like, old = (jax.eval_shape(tx.init, params) for tx in forms)
        old = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), old)
        events = itertools.count()

        def on_line(*_):  # A comprehension may loop without calling anything.
            next(events)
            return on_line

        sys.settrace(lambda frame, *_: on_line if "_storage" in frame.f_code.co_filename else None)
        try:
            minopt.migrate(like, old)
        finally:
            sys.settrace(None)
        return next(events)

    assert work(100) < 10.5 * work(10)


SKIP = minopt.skip_not_finite
INSIDE = minopt.accumulate(minopt.guarded(minopt.sgd(0.1)), 2, skip=SKIP)


@pytest.mark.parametrize(
    ("opt", "clocks", "old", "new"),
    [
        (INSIDE, (9, 7), [2], [0, 2]),
        (minopt.guarded(minopt.accumulate(minopt.sgd(0.1), 2, skip=SKIP)), (14, 7), [2], [2, 0]),
        (minopt.guarded(INSIDE), (18, 9, 7), [3, 2], [3, 0, 2]),
    ],
    ids=["inside", "outside", "both"],
)
def test_the_skips_in_old_dicts_stay_with_guarded(opt, clocks, old, new):
    def numbered(name, values):
        return {name + n: np.int32(x) for n, x in zip(("", "_2", "_3"), values, strict=False)}

    def skips(values):
        return numbered("skipped", values) | numbered("skipped_in_a_row", np.sign(values))

    like = to_optax(opt).init(jnp.ones(2))
    counters = {k: x for k, x in like["counters"].items() if not k.startswith("skipped")}
    counters |= numbered("gradient_step", clocks) | skips(old)
    migrated = minopt.migrate(like, like | {"counters": counters})["counters"]
    assert {name: migrated[name] for name in skips(new)} == skips(new)


def test_the_skips_in_the_old_default_stay_with_guarded():
    opt = minopt.accumulate(minopt.guarded(minopt.sgd(0.1)), 2, skip=lambda *_: (False, {}))
    old = jax.tree.map(jnp.ones_like, to_optax(opt, like_params=False).init(jnp.ones(2)))
    for name in ("skipped", "skipped_in_a_row"):
        del old.state._root.inner.counters[name]
    counters = minopt.migrate(to_optax(opt).init(jnp.ones(2)), old)["counters"]
    assert (counters["skipped"], counters["skipped_2"], counters["skipped_in_a_row_2"]) == (0, 1, 1)


@pytest.mark.parametrize("wrap", [minopt.unfused, minopt.guarded])
def test_leaves_of_the_old_default_keep_apart_whatever_their_names(wrap):
    params = {"a": {"w": 1.0}, "value": {"a": {"w": 2.0}}, "x/~/y": 3.0, "x/y": {"value": 4.0}}
    tx, state = to_optax(opt := wrap(minopt.adam(0.1))), train(opt, params, 1)
    old = set_state(to_optax(opt, like_params=False).init(params), state, 1)
    assert_same_bits(minopt.migrate(tx.init(params), old), set_state(tx.init(params), state, 1))
