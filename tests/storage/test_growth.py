"""Work grows no faster than the leaves. It is counted, never timed."""

import gc
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_same_bits, stack

import minopt
from minopt._state import pools

SGD = minopt.sgd(0.1)


def numbered(shapes, dtype="float32"):
    """Leaves in which nearly every number differs."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(pools, "MIN_LEAVES", 8)
    monkeypatch.setattr(pools, "_LEAVES_PER_CALL", 4)


def test_get_params_of_many_leaves_compiles_few_results_and_only_once(compilations, monkeypatch):
    params, programs, cut = numbered([(2, 2), (3,), ()] * 700), set(), pools._slice_leaves
    monkeypatch.setattr(pools, "_slice_leaves", lambda *args: programs.add(args[-1]) or cut(*args))
    state = SGD.init_fn(params)
    assert_same_bits(SGD.params_fn(state), params)
    assert 0 < sum(map(len, programs)) < 300
    compilations.clear()
    assert_same_bits(SGD.params_fn(state), params)
    assert not compilations


def test_rounds_cover_any_mix_of_shapes_with_few_results():
    shapes = dict(enumerate((int(n),) for n in np.random.default_rng(0).zipf(1.5, 10_000) % 30))
    starts = np.cumsum([0, *(size for (size,) in shapes.values())])
    programs = pools.plan(shapes)
    assert sorted(n for p in programs for row in p.leaves for n in row) == list(shapes)
    for program in programs:
        assert np.array_equal(program.starts, starts[program.leaves])
        assert {tuple(shapes[n] for n in row) for row in program.leaves} == {program.shapes}
    assert sum(len(program.shapes) for program in programs) < 600


@pytest.mark.usefixtures("small_pools")
def test_pools_keep_dtypes_frozen_leaves_and_leading_axes():
    params = {
        "train": numbered([(2,), (1, 3)] * 5) + numbered([(2,)] * 3, jnp.bfloat16),
        "keep": [*numbered([(2,)] * 3), np.int32(3), np.ones(9000, "float32")],
    }
    opt = minopt.partition({"train": SGD, "keep": minopt.frozen()}, {k: k for k in params})
    state = opt.init_fn(params)
    assert_same_bits(opt.params_fn(state), params)
    assert_same_bits(minopt.eval_params(state), params)
    both = stack([params, jax.tree.map(np.negative, params)])
    assert_same_bits(opt.params_fn(jax.vmap(opt.init_fn)(both)), both)
    with pytest.raises(TypeError, match="sgd was given a state made by partition"):
        SGD.params_fn(state)


def test_a_traced_get_params_uses_no_pool(monkeypatch):
    def programs():
        state = SGD.init_fn([1.0] * 12)
        traced = jax.make_jaxpr(lambda state: SGD.params_fn(state))(state)
        return traced, jax.jit(lambda: SGD.params_fn(state)).lower().as_text()

    before = programs()
    monkeypatch.setattr(pools, "MIN_LEAVES", 8)
    assert list(map(str, programs())) == list(map(str, before))


def count_work(function):
    """How many functions are called, and how many objects Python's collector examines."""
    counts = [0, 0]

    def on_call(frame, event, argument):
        counts[0] += event in ("call", "c_call")

    def on_collection(phase, info):
        if phase == "start":
            counts[1] += sum(len(gc.get_objects(n)) for n in range(info["generation"] + 1))

    gc.collect(1)
    gc.callbacks.append(on_collection)
    sys.setprofile(on_call)
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.callbacks.remove(on_collection)
    return counts


@pytest.mark.parametrize("how", ["load", "pickle"])
def test_ten_times_the_leaves_take_ten_times_the_work(tmp_path, how):
    def work(leaves):
        state = minopt.adam(0.1).init_fn(numbered([(2,)] * leaves))
        minopt.save(tmp_path / "run", state, 0)
        if how == "load":
            return count_work(lambda: minopt.load(tmp_path / "run", state))
        return count_work(lambda: pickle.loads(pickle.dumps(state)))

    (few, _), (many, examined) = work(40), work(400)
    assert many < 10.5 * few
    # Objects that survive their examination set off scans of the whole heap.
    assert examined / 400 < {"load": 10, "pickle": 60}[how]
    assert gc.isenabled()


def test_loading_leaves_the_collector_as_it_was(tmp_path):
    with pytest.raises(FileNotFoundError):
        minopt.load(tmp_path / "missing", SGD.init_fn(1.0))
    assert gc.isenabled()
    gc.disable()
    try:
        pickle.loads(pickle.dumps(SGD.init_fn(1.0)))
        assert not gc.isenabled()
    finally:
        gc.enable()
