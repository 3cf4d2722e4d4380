"""Files that a release wrote, which every later one must open. Never rewrite them.

A release that stores anything new gets a module of cases and a line in `RELEASES`. Write its
folder with `PYTHONPATH=tests/support python tests/storage/test_golden.py NAME`.
"""

import functools
import inspect
import io
import json
import operator
import pickle
import re
import sys
import zipfile
from pathlib import Path

import golden_additions
import golden_cases
import golden_v2
import golden_v2_additions
import golden_v3
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_close, assert_same_bits, finish, mixed_tree, python, train
from clients import require
from golden_cases import END, MAKERS, SAVED_AT

import minopt

GOLDEN = Path(__file__).with_name("golden")
RELEASES = {
    "v1": golden_cases,
    "v1-additions": golden_additions,
    "v2": golden_v2,
    "v2-additions": golden_v2_additions,
    "v3": golden_v3,
}
FIRST, SECOND, THIRD, FOURTH, FIFTH = FOLDERS = [GOLDEN / name for name in RELEASES]
CUSTOM = {name: x for module in RELEASES.values() for name, x in module.CUSTOM.items()}
SCHEDULE = minopt.warmup(minopt.cosine_decay(0.1, 10), 1)
GROUPS = {"a": minopt.lookahead(minopt.adam(SCHEDULE), 2), "b": minopt.frozen()}
LABELS = {name: "b" if name == "cube" else "a" for name in mixed_tree()}
OPT = minopt.accumulate(minopt.partition(GROUPS, LABELS), 2, skip=minopt.skip_not_finite)
PLAIN = minopt.adam(0.1)
CASES = {GOLDEN / name: module.cases() for name, module in RELEASES.items()}

# Where results have been corrected since the release, a resumed run is compared only in
# the entries that match, and within this tolerance.
CORRECTED = {
    "soap": (r"\['rest'\]|/m$|/gram", 1e-5),  # When the bases are found.
    "schedule_free_warmup": ("/v$", 1e-5),  # Which step size weights a step.
    "lbfgs": ("params|^\\[.(live|eval)|loss|steps", 1e-4),  # Near the minimum, the rest is noise.
    # How a narrow slot is rounded.
    "adamw_narrow": ("", 1e-2),
    "compact_16": ("", 1e-2),
    "compact_8": ("", 5e-2),
    "schedule_free_narrow": ("", 1e-2),
    "accumulate_narrow": ("", 1e-2),
    "roles_compact": ("", 1e-2),
    "narrow_trace": ("", 5e-2),
    "compact_weights": ("", 1e-2),
    "compact_moments": ("", 5e-2),
    "ns_dtype": ("", 1e-2),  # Where the iteration rounds to bfloat16.
}

# Their unpacked pickles do not show that they need a count, and gain it at the first update.
COUNTED_BY_ARGUMENTS = {"accumulate_narrow", "adamw_narrow", "narrow_trace", "schedule_free_narrow"}
COUNTED_BY_ARGUMENTS |= {"seed", "seed_per_matrix"}

each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
each_case = pytest.mark.parametrize(
    ("folder", "name"),
    [pytest.param(f, name, id=f"{f.name}-{name}") for f in FOLDERS for name in CASES[f]],
)


def keys_of(tree):
    """Orbax stores a state under these."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def pytree_keys():
    sizes = {"shared": jnp.ones(8192), "too": jnp.ones(2), "alone": jnp.ones(8193)}
    states = [OPT.init_fn(mixed_tree()), PLAIN.init_fn(sizes)]
    states += [PLAIN.init_fn([1.0] * 300), PLAIN.init_fn([jnp.ones(8192)] * 40)]
    return keys_of(states)


def without_counts(entries):
    """The entries that all releases have, under today's names."""
    counts = r"counters.*\b(age|since_restart|update_count|call_count)\b"
    counts += r"|accumulate/skipped|_root\.inner\.counters..skipped"
    return {
        k.replace("/restarted/", "/"): x for k, x in entries.items() if not re.search(counts, k)
    }


def comparable(folder, entries):
    """The entries that the release of this folder shares with today's."""
    return entries if folder == FIFTH else without_counts(entries)


def outcome(opt, state):
    """A state's entries, and the weights that a user reads from it."""
    weights = {"live": opt.params_fn(state), "eval": minopt.eval_params(state)}
    named = zip(keys_of(weights), map(np.asarray, jax.tree.leaves(weights)), strict=True)
    return minopt.state_dict(state) | dict(named)


def public():
    modules = minopt, minopt.meta, minopt.meta.losses, minopt.meta.tasks, minopt.interop
    modules += minopt.kit, minopt.kit.ops
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def pickled_names():
    """Each public function and class, as a pickle that holds it names it."""
    found = {k: x for k, x in public().items() if inspect.isfunction(x) or type(x) is type}
    return {name: pickle.dumps(x, 0).decode() for name, x in found.items()}


def summary(x):
    """An array's values, or for a large one the mean of each column."""
    return x.astype(float).mean(0) if x.size > 100 else x.astype(float)


def through_optax(case, state, start, end):
    """`(params, state)` of `to_optax`, after the case's gradients."""
    tx = minopt.interop.to_optax(case.opt)

    def update(i, grads, both):
        changes, inner = tx.update(grads, both[1], both[0])
        return jax.tree.map(jnp.add, both[0], changes), inner

    return case.train(state or (case.params(), tx.init(case.params())), start, end, update)


def functions():
    names = [*MAKERS, "skip_not_finite", "skip_large_updates"]
    return {name: getattr(minopt, name) for name in names} | golden_cases.CUSTOM


def write(folder):
    folder.mkdir()
    module = RELEASES[folder.name]
    members = {"schedules.pickle": module.schedules()}
    members["schedules.json"] = {
        name: {"config": minopt.get_config(f), "values": [float(f(i)) for i in range(12)]}
        for name, f in module.schedules().items()
    }
    for name, case in module.like_params().items():
        members[f"{name}/like_params.pickle"] = jax.device_get(through_optax(case, None, 0, 2)[1])
    for name, case in CASES[folder].items():
        state = case.train(case.opt.init_fn(case.params()), 0, SAVED_AT)
        minopt.save(folder / "draft", state, SAVED_AT)
        end = outcome(case.opt, case.train(state, SAVED_AT, END))
        members |= {
            f"{name}/checkpoint.npz": (folder / "draft").read_bytes(),
            f"{name}/state.pickle": state,
            f"{name}/unpacked.pickle": minopt.unpack_optimizer_state(state),
            f"{name}/triple.pickle": case.opt,
            f"{name}/functions.pickle": tuple(case.opt),
            f"{name}/config.json": minopt.get_config(case.opt),
            f"{name}/keys.json": keys_of(state),
            f"{name}/end.json": {k: [x.dtype.name, summary(x).tolist()] for k, x in end.items()},
        }
    for name, (case, state, frozen) in getattr(module, "version_2_files", dict)().items():
        minopt.save(folder / "draft", state, SAVED_AT, frozen=frozen)
        members[f"{name}/checkpoint.npz"] = (folder / "draft").read_bytes()
        members[f"{name}/state.pickle"] = state
        members[f"{name}/outcome.pickle"] = outcome(case.opt, state)
    (folder / "draft").unlink()
    encode = {".npz": bytes, ".json": json.dumps, ".pickle": pickle.dumps}
    with zipfile.ZipFile(folder / "cases.zip", "x", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            archive.writestr(name, encode[Path(name).suffix](value))
    (folder / "names.json").write_text(json.dumps(pickled_names(), indent=1) + "\n")


@functools.cache
def members_of(folder):
    with zipfile.ZipFile(folder / "cases.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def stored(folder, member):
    decode = {".npz": bytes, ".json": json.loads, ".pickle": pickle.loads}
    return decode[Path(member).suffix](members_of(folder)[member])


def stored_states(folder, name, tmp_path):
    """The same state from its checkpoint, its pickle and its unpacked form's pickle."""
    file, case = tmp_path / "checkpoint.npz", CASES[folder][name]
    file.write_bytes(stored(folder, f"{name}/checkpoint.npz"))
    loaded, step = minopt.load(file, jax.eval_shape(case.opt.init_fn, case.params()))
    assert step == SAVED_AT
    packed = minopt.pack_optimizer_state(stored(folder, f"{name}/unpacked.pickle"))
    return loaded, stored(folder, f"{name}/state.pickle"), packed


def contents(file):
    """A checkpoint's manifest and its arrays' bytes, read without minopt."""
    with np.load(file) as arrays:
        raw = {name: arrays[name].tobytes() for name in arrays if name != "manifest"}
        manifest = json.loads(arrays["manifest"].item())
    return manifest, raw


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def test_stored_files_open_and_resume(folder=FIRST):
    assert minopt.from_config(json.loads((folder / "config.json").read_text())) == OPT
    assert unpickled(folder, "triple") == OPT
    released_keys = dict.fromkeys((folder / "keys.txt").read_text().splitlines())
    assert without_counts(released_keys) == without_counts(dict.fromkeys(pytree_keys()))
    pickled = unpickled(folder, "state")
    loaded, step = minopt.load(folder / "checkpoint.npz", jax.eval_shape(OPT.init_fn, mixed_tree()))
    assert_same_bits(minopt.state_dict(loaded), minopt.state_dict(pickled))
    packed = minopt.pack_optimizer_state(unpickled(folder, "unpacked"))
    for opt, state in ((OPT, loaded), (OPT, pickled), (PLAIN, packed)):
        resumed = train(opt, mixed_tree(), 8, state, step)
        assert_close(minopt.state_dict(resumed), minopt.state_dict(train(opt, mixed_tree(), 8)))


@each_case
def test_stored_states_open_bit_for_bit(folder, name, tmp_path):
    manifest, raw = contents(io.BytesIO(stored(folder, f"{name}/checkpoint.npz")))
    for state in stored_states(folder, name, tmp_path):
        arrays = comparable(folder, minopt.state_dict(state))
        types = {k: [x.dtype.name, [*x.shape]] for k, x in arrays.items()}
        assert types == comparable(folder, manifest["arrays"])
        assert {k: x.tobytes() for k, x in arrays.items()} == comparable(folder, raw)


@pytest.mark.parametrize("name", CASES[FIFTH])
def test_a_checkpoint_is_written_as_the_last_release_wrote_it(name, tmp_path):
    minopt.save(tmp_path / "again", stored(FIFTH, f"{name}/state.pickle"), SAVED_AT)
    released = io.BytesIO(stored(FIFTH, f"{name}/checkpoint.npz"))
    assert contents(tmp_path / "again") == contents(released)


@each_case
def test_the_keys_that_orbax_stored_differ_only_in_the_counts(folder, name):
    case, keys = CASES[folder][name], stored(folder, f"{name}/keys.json")
    today = keys_of(jax.eval_shape(case.opt.init_fn, case.params()))
    # Without `restarted`, the nodes inside it are one level further out.
    level = ".inner" if "since_restart" in str(keys) else ""
    old, new = (comparable(folder, {k.replace(level, ""): 0 for k in x}) for x in (keys, today))
    assert old == new


@each_case
def test_stored_triples_and_configs_equal_new_ones(folder, name):
    opt, config = CASES[folder][name].opt, stored(folder, f"{name}/config.json")
    assert minopt.from_config(config, CUSTOM) == opt
    assert stored(folder, f"{name}/triple.pickle") == opt
    assert minopt.Optimizer(*stored(folder, f"{name}/functions.pickle")) == opt


@each_case
@pytest.mark.sampled(8)
def test_a_resumed_run_ends_where_the_release_did(folder, name, tmp_path):
    case, (loaded, *pickled) = CASES[folder][name], stored_states(folder, name, tmp_path)
    like = jax.eval_shape(case.opt.init_fn, case.params())
    for state in (loaded, *pickled):
        state = minopt.migrate(like, state) if name in COUNTED_BY_ARGUMENTS else state
        assert jax.tree.structure(state) == jax.tree.structure(like)
    got = outcome(case.opt, case.train(loaded, SAVED_AT, END))
    assert_same_bits(outcome(case.opt, case.train(pickled[0], SAVED_AT, END)), got)
    got, want = comparable(folder, got), comparable(folder, stored(folder, f"{name}/end.json"))
    assert got.keys() == want.keys()
    pattern, tolerance = CORRECTED.get(name, ("", 1e-5))
    assert any(re.search(pattern, key) for key in want)
    for key, (dtype, values) in want.items():
        x = summary(got[key])
        assert (got[key].dtype.name, x.shape) == (dtype, np.shape(values)), key
        assert np.isfinite(x).all(), key
        if re.search(pattern, key):
            # A half-precision weight may round the other way.
            limit = max(tolerance, 1e-2 if dtype.endswith("float16") else 0)
            np.testing.assert_allclose(x, values, limit, limit, err_msg=key)


@pytest.mark.parametrize(
    ("folder", "name"), [(FIRST, "accumulate"), (SECOND, "guarded")], ids=["v1", "v1-additions"]
)
def test_set_step_finds_the_clock_that_a_released_pickle_does_not_name(folder, name):
    counters = minopt.counters(minopt.set_step(stored(folder, f"{name}/state.pickle"), 50))
    assert counters["gradient_step"] == counters["update_count"] == 50


@pytest.mark.parametrize("name", ["adam", "bare_rule"])
def test_a_stored_update_fn_runs_on_a_stored_state(name, folder=FIRST):
    case, state = CASES[folder][name], stored(folder, f"{name}/state.pickle")
    _, update, _ = stored(folder, f"{name}/functions.pickle")
    assert_same_bits(case.train(state, SAVED_AT, END, update), case.train(state, SAVED_AT, END))


@pytest.mark.parametrize("name", ["frozen_left_out", "evaluated", "evaluated_and_frozen_left_out"])
def test_a_file_of_version_2_opens_whole(name, tmp_path):
    case, _, frozen = golden_v2.version_2_files()[name]
    file, want = tmp_path / "checkpoint.npz", stored(THIRD, f"{name}/outcome.pickle")
    file.write_bytes(stored(THIRD, f"{name}/checkpoint.npz"))
    assert contents(file)[0]["version"] == 2
    pickled = stored(THIRD, f"{name}/state.pickle")
    params = case.opt.params_fn(pickled)
    loaded, step = minopt.load(file, case.opt.init_fn(params))
    for state in (pickled, loaded):
        assert_same_bits(without_counts(outcome(case.opt, state)), without_counts(want))
        minopt.save(tmp_path / "again", state, step, frozen=frozen)
        assert_same_bits(minopt.load(tmp_path / "again", case.opt.init_fn(params))[0], state)
    assert_same_bits(minopt.load_params(file, params, evaluate=True), minopt.eval_params(pickled))


@pytest.mark.parametrize(
    ("folder", "name"),
    [(f, name) for f in (SECOND, THIRD, FIFTH) for name in RELEASES[f.name].like_params()],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.sampled(2)
def test_a_stored_state_like_the_parameters_migrates_and_goes_on(folder, name):
    require("optax")
    case, old = CASES[folder][name], stored(folder, f"{name}/like_params.pickle")
    params, new = through_optax(case, None, 0, 2)
    old = minopt.migrate(new, old)
    got, want = (through_optax(case, (params, state), 2, 3)[0] for state in (old, new))
    assert_close(got, want, 0.05 if "compact" in name else 1e-5)


def test_stored_makers_open():
    assert stored(FIRST, "functions.pickle") == functions()


@each_folder
def test_a_pickle_of_any_public_function_or_class_opens(folder):
    for name, text in json.loads((folder / "names.json").read_text()).items():
        assert pickle.loads(text.encode()) is operator.attrgetter(name.partition(".")[2])(minopt)


def test_a_new_pickle_of_a_function_names_a_public_module():
    modules = {x.__module__ for x in public().values() if inspect.isfunction(x)}
    assert not [module for module in modules if "._" in module]


def test_new_pickles_name_one_private_module():
    opt = minopt.compact(minopt.guarded(minopt.adam(SCHEDULE)), moments=8)
    state = opt.init_fn({"w": jnp.ones((100, 100)), "key": jax.random.key(0)})
    things = opt, opt.update_fn, state, minopt.unpack_optimizer_state(state), type(state), type(opt)
    things += minopt.interop.to_numpyro(opt), minopt.summary(opt, 0, state)
    assert set(re.findall(rb"minopt[\w.]*", pickle.dumps(things, 0))) == {
        b"minopt",
        b"minopt._pickle_names",
    }


def test_a_module_gets_no_old_name_that_no_pickle_needs():
    assert not hasattr(minopt.interop, "adam")
    assert not hasattr(sys.modules["minopt._core.lift"], "adam")


def test_a_released_path_resolves_in_a_process_that_has_not_imported_minopt():
    finish(python("-c", r"import pickle; pickle.loads(b'cminopt._core.lift\noptimizer\n.')"))


@each_folder
def test_stored_schedules_open(folder):
    pickled, schedules = stored(folder, "schedules.pickle"), RELEASES[folder.name].schedules()
    assert pickled == schedules
    for name, record in stored(folder, "schedules.json").items():
        assert minopt.from_config(record["config"], CUSTOM) == schedules[name]
        assert [pickled[name](i) for i in range(12)] == pytest.approx(record["values"])


def test_an_old_file_loads_though_it_never_got_its_adjustable_named_params():
    groups = {"a": minopt.momentum(minopt.adjustable("params", 0.1), 0.9), "f": minopt.frozen()}
    opt = minopt.partition(groups, {"w": "a", "base": "f"})
    file = THIRD / "adjustable_named_params.npz"
    state, _ = minopt.load(file, opt.init_fn({"w": jnp.ones(2), "base": jnp.ones(3)}))
    assert_close([opt.params_fn(state)["w"][0], minopt.counters(state)["params"]], [0.9, 0.1])


if __name__ == "__main__":
    write(GOLDEN / sys.argv[1])
