"""Work grows no faster than the leaves. It is counted, never timed."""

import itertools
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import assert_same_bits

import minopt

SGD = minopt.sgd(0.1)


def numbered(shapes, dtype="float32"):
    """Leaves in which nearly every number differs."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def test_get_params_of_very_many_leaves_compiles_only_once(compilations):
    params = {
        "train": numbered([(2, 2), (3,), ()] * 350) + numbered([(2,)] * 3, jnp.bfloat16),
        "keep": [*numbered([(2,)] * 3), np.int32(3), np.ones(9000, "float32")],
    }
    opt = minopt.partition({"train": SGD, "keep": minopt.frozen()}, {k: k for k in params})
    state = opt.init_fn(params)
    assert_same_bits(opt.params_fn(state), params)
    compilations.clear()
    assert_same_bits(opt.params_fn(state), params)
    assert not compilations


def count_calls(function):
    calls = itertools.count()
    sys.setprofile(lambda frame, event, argument: event in ("call", "c_call") and next(calls))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("how", ["load", "pickle"])
def test_ten_times_the_leaves_take_ten_times_the_work(tmp_path, how):
    def work(leaves):
        state = minopt.adam(0.1).init_fn(numbered([(2,)] * leaves))
        minopt.save(tmp_path / "run", state, 0)
        if how == "load":
            return count_calls(lambda: minopt.load(tmp_path / "run", state))
        return count_calls(lambda: pickle.loads(pickle.dumps(state)))

    assert work(400) < 10.5 * work(40)


def test_ten_times_the_groups_with_masks_take_ten_times_the_work():
    def work(groups):
        params = {f"g{n}": {"w": np.ones((2, 2)), "b": np.ones(2)} for n in range(groups)}
        rules = {k: minopt.adamw(0.1, mask=minopt.by_path({"b$": 0}, default=1)) for k in params}
        opt = minopt.partition(rules, {k: k for k in params})
        return count_calls(
            lambda: jax.eval_shape(lambda x: opt.update_fn(0, x, opt.init_fn(x)), params)
        )

    work(1)
    assert work(60) < 11 * work(6)
