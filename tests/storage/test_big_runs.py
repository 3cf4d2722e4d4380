"""Checkpoints without their frozen leaves, and weights without their optimizer."""

import copy
import io
import json
import pickle
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_same_bits, gradients, mixed_tree, small_tree
from jax.sharding import NamedSharding
from test_golden import CASES, FIRST, SECOND, stored

import minopt
from minopt._state.state import layout_and_root, make_state
from minopt._storage import archive

ADAM = minopt.adam(0.1)
BASE = {"large": np.ones((96, 96), "float32"), "x": jnp.arange(2.0), "y": jnp.ones(3), "n": 5}
PARAMS = {"base": BASE | {"half": jnp.bfloat16(2), "key": jax.random.key(1)}, "head": small_tree()}
LORA = minopt.partition({"base": minopt.frozen(), "head": ADAM}, {k: k for k in PARAMS})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run"


def abstract(tree):
    return jax.eval_shape(lambda: tree)


def trained(opt, params):
    """A state in which every slot has values of its own, as after some steps."""
    layout, root = layout_and_root(opt.init_fn(params))
    rng = np.random.default_rng(0)

    def changed(x):
        if x.dtype == np.uint16:  # The scales of 8-bit codes.
            return jnp.asarray(rng.integers(145, 150, x.shape), x.dtype)
        return jnp.asarray(rng.uniform(0, 100, x.shape).astype(x.dtype))

    return make_state(layout, root.replace(inner=jax.tree.map(changed, root.inner)))


def with_evaluated(state, *paths):
    """The state, evaluating the frozen buffers of these leaves at 7."""
    layout, root = layout_and_root(state)
    evaluated = {
        key: jnp.full_like(x, 7)
        for key, x in root.slots["params"].items()
        if any(layout.paths[n] in paths for n in layout.leaf_indices[key])
    }
    return make_state(layout, root.replace(slots=root.slots | {"evaluated": evaluated}))


def manifest(file):
    with np.load(file) as arrays:
        return json.loads(arrays["manifest"].item())


def rewrite(file, **fields):
    """Changes the manifest, and leaves every checksum right."""
    text = json.dumps(manifest(file) | fields).encode()
    with np.load(file) as arrays:
        members = dict(arrays) | {"manifest": np.array(text)}
    with open(file, "w+b") as stream:
        archive.write(stream, members.items())


def test_frozen_leaves_are_left_out_and_come_from_like(file):
    state, like = trained(LORA, PARAMS), LORA.init_fn(PARAMS)
    minopt.save(file, state, 3, frozen=False)
    assert file.stat().st_size < BASE["large"].nbytes / 4
    assert manifest(file)["frozen"]["['base']['large']/params"] == [
        "float32",
        [96, 96],
        zlib.crc32(BASE["large"].tobytes()),
    ]
    with np.load(file) as arrays:
        assert not [name for name in arrays if "base" in name]
        assert_same_bits(minopt.load_state_dict(like, arrays), state)
    assert_same_bits(minopt.load_params(file, PARAMS), LORA.params_fn(state))
    unfused, _ = minopt.load(file, minopt.unfused(LORA).init_fn(PARAMS))
    assert_same_bits(minopt.state_dict(unfused), minopt.state_dict(state))
    loaded, step = minopt.load(file, like)
    jax.tree.map(lambda x: x.delete(), like)  # As a step that donates it does.
    assert_same_bits((loaded, step), (state, 3))
    with pytest.raises(ValueError, match=r"\['base'\].*/params is deleted"):
        minopt.load(file, like)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("y", jnp.array([1.0, 1, 2])),
        ("n", 6),
        ("key", jax.random.key(2)),
        ("half", jnp.bfloat16(3)),
    ],
)
def test_a_frozen_leaf_that_differs_or_is_abstract_is_refused_by_name(file, name, value):
    minopt.save(file, LORA.init_fn(PARAMS), 0, frozen=False)
    other, refused = PARAMS | {"base": PARAMS["base"] | {name: value}}, rf"\['{name}'\]\S* "
    with pytest.raises(ValueError, match=f"run: .*{refused}differs"):
        minopt.load(file, LORA.init_fn(other))
    with np.load(file) as arrays, pytest.raises(ValueError, match=f"{refused}differs"):
        minopt.load_state_dict(LORA.init_fn(other), arrays)
    with pytest.raises(ValueError, match=f"run: .*{refused}differs"):
        minopt.load_params(file, other)
    with pytest.raises(ValueError, match=f"run: .*{refused}is abstract"):
        minopt.load_params(file, PARAMS | {"base": PARAMS["base"] | {name: abstract(value)}})
    with pytest.raises(ValueError, match=r"run: .*\['base'\]\S* is abstract"):
        minopt.load(file, abstract(LORA.init_fn(PARAMS)))


def test_frozen_must_be_a_flag(file):
    with pytest.raises(TypeError, match="frozen must be True or False"):
        minopt.save(file, LORA.init_fn(PARAMS), 0, frozen="no")


@pytest.mark.parametrize("frozen", [True, False])
def test_evaluated_weights_of_frozen_leaves_are_kept(file, frozen):
    fresh = LORA.init_fn(PARAMS)
    state = with_evaluated(trained(LORA, PARAMS), "['base']['x']", "['base']['half']")
    minopt.save(file, state, 0, frozen=frozen)
    assert_same_bits(minopt.load(file, fresh)[0], state)
    assert_same_bits(minopt.load_state_dict(abstract(fresh), minopt.state_dict(state)), state)
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    assert_same_bits(minopt.load_params(file, PARAMS), LORA.params_fn(state))
    weights = minopt.load_params(file, PARAMS, evaluate=True)
    assert_same_bits(weights, minopt.eval_params(state))
    assert [weights["base"][name].max() for name in ("x", "y", "half", "large")] == [7, 7, 7, 1]

    alone = with_evaluated(minopt.unfused(LORA).init_fn(PARAMS), "['base']['x']")
    minopt.save(file, alone, 0, frozen=frozen)  # In `fresh`, x shares a buffer with y.
    assert_same_bits(minopt.eval_params(minopt.load(file, fresh)[0]), minopt.eval_params(alone))
    minopt.save(file, fresh, 0, frozen=frozen)
    assert_same_bits(minopt.load(file, state)[0], fresh)


FREE = minopt.schedule_free_adamw(0.1)
GROUPS = {"half": minopt.lookahead(FREE), "large": FREE, "rest": minopt.frozen()}
PARTED = minopt.partition(GROUPS, lambda params: {k: k if k in GROUPS else "rest" for k in params})
EVALUATED = {
    "plain": ADAM,
    "partition": PARTED,
    "average": minopt.average_params(PARTED, 0.9),
    "8 bits": minopt.compact(FREE, moments=8),
    "16 bits": minopt.compact(FREE, weights=16),
    "16-bit point": minopt.compact(minopt.lookahead(ADAM), weights=16),
}


@pytest.mark.parametrize("name", EVALUATED)
@pytest.mark.sampled(2)
def test_load_params_gives_what_the_state_would(file, name):
    params = mixed_tree() | {"large": jnp.ones((90, 100), jnp.bfloat16), "a']/params:": 1.0}
    state = trained(EVALUATED[name], params)
    live, evaluated = EVALUATED[name].params_fn(state), minopt.eval_params(state)
    assert np.array_equal(live["large"], evaluated["large"]) == (name == "plain")
    for frozen, like in [(True, abstract(params)), (False, params)]:
        minopt.save(file, state, 0, frozen=frozen)
        assert_same_bits(minopt.load_params(file, like), live)
        assert_same_bits(minopt.load_params(file, like, evaluate=True), evaluated)


@pytest.mark.parametrize(("folder", "name"), [(FIRST, "adam"), (SECOND, "compact_16")])
def test_load_params_opens_a_released_file_but_cannot_evaluate_it(file, folder, name):
    case, state = CASES[folder][name], stored(folder, f"{name}/state.pickle")
    file.write_bytes(stored(folder, f"{name}/checkpoint.npz"))
    assert_same_bits(minopt.load_params(file, case.params()), case.opt.params_fn(state))
    with pytest.raises(ValueError, match=r"run: an earlier minopt.*eval_params\(load"):
        minopt.load_params(file, case.params(), evaluate=True)


def test_load_params_reads_only_the_weights_and_places_them(file, monkeypatch):
    class Counting(io.FileIO):
        def read(self, size=-1):
            sizes.append(len(data := super().read(size)))
            return data

    sizes, params = [], [jnp.ones((512, 512))] * 4
    minopt.save(file, ADAM.init_fn(params), 0)
    rows = NamedSharding(jax.make_mesh((4,), ("d",)), jax.P("d"))
    monkeypatch.setattr("minopt._storage.checkpoint.open", Counting, raising=False)
    weights = minopt.load_params(file, [jax.ShapeDtypeStruct((512, 512), "f", sharding=rows)] * 4)
    assert 0.33 < sum(sizes) / file.stat().st_size < 0.36
    assert [x.sharding for x in weights] == [rows] * 4


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.ones(2), "b": 1.0, "z": 1.0}, r"missing: \['z'\]"),
        ({"w": np.ones(2)}, r"unexpected: \['b'\]"),
        ({"w": np.ones(3), "b": 1.0}, r"\['w'\] is float32\[2\], expected float32\[3\]"),
        ({"w": np.ones(2), "b": jnp.bfloat16(1)}, r"\['b'\] is float32\[\], expected bfloat16"),
    ],
)
def test_load_params_refuses_another_model(file, like, message):
    minopt.save(file, ADAM.init_fn({"w": np.ones(2), "b": 1.0}), 0)
    with pytest.raises(ValueError, match=f"(?s)run: its weights differ.*{message}"):
        minopt.load_params(file, like)


def test_load_params_refuses_damage_and_weights_that_it_cannot_find(file):
    state = ADAM.init_fn(weights := jnp.full(4, 3.0))
    with pytest.raises(TypeError, match="tree of parameters"):
        minopt.load_params(file, state)
    minopt.save(file, state, 0)
    whole = file.read_bytes()
    damaged = whole.replace(np.asarray(weights).tobytes(), bytes(16))
    foreign = io.BytesIO()
    zipfile.ZipFile(foreign, "w").close()
    for content in (damaged, whole[:-1], foreign.getvalue()):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="cannot load .*run: it.*damaged"):
            minopt.load_params(file, weights)
    opaque = minopt.optimizer(lambda: (lambda x: x / 2, lambda i, g, x: x, lambda x: 2 * x))()
    minopt.save(file, opaque.init_fn(weights), 0)
    with pytest.raises(ValueError, match=r"run: only the get_params.*load\(path"):
        minopt.load_params(file, weights)


def test_a_manifest_is_not_trusted(file):
    like = minopt.lookahead(ADAM).init_fn(1.0)
    minopt.save(file, like, 0)
    arrays = manifest(file)["arrays"]
    rewrite(file, arrays=arrays | {"./lookahead/slow": ["V1000000000", []]})
    with pytest.raises(ValueError, match="slow holds no numbers"):
        minopt.load_params(file, 1.0, evaluate=True)
    rewrite(file, arrays=arrays, frozen={"./lookahead/slow": ["float32", [], 0]})
    with pytest.raises(ValueError, match="slow, which is no frozen leaf"):
        minopt.load(file, like)


def test_a_copy_is_saved_in_the_background_after_its_state_was_donated(file):
    state = trained(LORA, PARAMS)
    snapshot = copy.deepcopy(state)
    jax.jit(LORA.update_fn, donate_argnums=2)(0, gradients(PARAMS, 0), state)
    assert all(x.is_deleted() for x in jax.tree.leaves(state))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(minopt.save, file, snapshot, 0).result()
    assert_same_bits(minopt.load(file, snapshot)[0], trained(LORA, PARAMS))


def test_an_ellipsis_in_like_is_neither_read_nor_checked_nor_needed(tmp_path):
    params = {"base": [jnp.ones(2)] * 20_000, "head": {"w": jnp.ones(3)}, "head2": jnp.ones(1)}
    labels = {"base": 0, "head": 1, "head2": 1}
    opt = minopt.partition({0: minopt.frozen(), 1: minopt.sgd(0.1)}, labels)
    minopt.save(tmp_path / "run", opt.init_fn(params), 0, frozen=False)
    like = {"base": ..., "head": {"w": ...}, "head2": jnp.zeros(1), "new": ...}
    assert minopt.load_params(tmp_path / "run", like) == like | {"head2": 1}
    assert minopt.load_params(tmp_path / "run", ...) is ...
    for mismatch in ({"base": ..., "head": ...}, {"base": ..., "head": ..., "head2": None}):
        with pytest.raises(ValueError, match=r"unexpected: \['head2'\]"):
            minopt.load_params(tmp_path / "run", mismatch)
