import copy
import functools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, CUSTOM, by_rank, heavy_ball

import minopt

SGD = minopt.sgd(0.1)


@pytest.mark.parametrize(
    "opt",
    [
        minopt.clipped(SGD, global_norm=np.inf),
        minopt.adamw(
            np.float32(0.1), jnp.float32(0.5), mu_dtype=jnp.bfloat16, mask={1: (True,), 2: [False]}
        ),
        minopt.sgd(minopt.piecewise_constant(np.array([1, 2]), (3, 2, 1))),
        minopt.partition({0: minopt.frozen(), 1: tuple(SGD)}, {"name": 0, "tuple": 1}),
        minopt.unfused(minopt.all_reduce(SGD, ("x", "y"))),
    ],
    ids=lambda opt: repr(opt).split("(")[0],
)
def test_any_argument_survives_strict_json(opt):
    assert (
        minopt.from_config(json.loads(json.dumps(minopt.get_config(opt), allow_nan=False))) == opt
    )


def test_equal_triples_are_one_static_argument():
    assert minopt.adam(0.1, 0.9) == minopt.adam(step_size=0.1) != minopt.adamw(0.1)
    traces = []
    run = jax.jit(lambda opt: traces.append(opt), static_argnums=0)
    for step_size in (0.1, 0.1, 0.2):
        run(minopt.adam(step_size))
    assert len(traces) == 2


def test_your_own_objects_are_found_by_name_alone():
    for opt in (heavy_ball(0.1), minopt.partition({"a": SGD}, by_rank)):
        with pytest.raises(ValueError, match="custom_objects"):
            minopt.from_config(minopt.get_config(opt))
    with pytest.raises(ValueError, match="step_size is a lambda.*def my_name"):
        minopt.get_config(minopt.sgd(lambda i: 0.1))

    def adam(step_size):
        return heavy_ball.__wrapped__(step_size)

    mine = minopt.optimizer(adam)
    assert minopt.from_config(minopt.get_config(mine(0.1)), {"adam": mine}) == mine(0.1)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"name": "os.system"}, ValueError, "unknown name 'os.system'.*adam, adamax"),
        ({"name": "sgd", "args": {"lr": 0.1}}, ValueError, "unknown sgd argument 'lr'.*step_size"),
        ({"name": "adam", "args": {"b1": 0.5}}, TypeError, "step_size"),
        ({"name": "sgd", "step_size": 0.1}, ValueError, "unknown key 'step_size'.*args"),
        ({"name": "sgd", "args": {"step_size": "1e-3"}}, TypeError, "step_size.*'1e-3'"),
        ({"name": "sgd", "version": 3}, ValueError, "version 3"),
        ({"name": "skip_not_finite"}, TypeError, "no rule"),
        ('{"name": "sgd"}', TypeError, "json.loads"),
    ],
)
def test_bad_configs_name_the_cause(config, error, message):
    with pytest.raises(error, match=message):
        minopt.from_config(config)


def frozen(config):
    """The config as libraries of settings hand it on: read-only, with tuples and NumPy's types."""
    if isinstance(config, dict):
        return types.MappingProxyType({key: frozen(x) for key, x in config.items()})
    if isinstance(config, list):
        return tuple(map(frozen, config))
    return np.array(config)[()] if isinstance(config, int | float) else config


def test_a_config_may_hold_any_mapping_tuples_and_numpy_scalars():
    mask = minopt.by_path({"bias": False}, default=True)
    for opt in (
        minopt.partition({"a": minopt.adamw(0.5, mask=mask), "b": SGD}, {"x": "a", "y": "b"}),
        minopt.partition({0: minopt.prodigy(betas=(0.5, 0.75))}, 0),
    ):
        assert minopt.from_config(frozen(minopt.get_config(opt))) == opt
    args = {"step_size": np.float32(0.5), "betas": (jnp.float32(0.5), 0.75)}
    written = {"name": "prodigy", "args": args}
    assert minopt.from_config(written) == minopt.prodigy(0.5, betas=(0.5, 0.75))


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [({"w": True}, ValueError, 'as {"dict"'), ({True}, TypeError, "cannot hold .* type set")],
)
def test_a_value_that_a_config_cannot_hold_is_named(mask, error, message):
    with pytest.raises(error, match=message):
        minopt.from_config({"name": "adamw", "args": {"step_size": 0.1, "mask": mask}})
    args = {"step_size": 0.1, "mask": {"dict": {"w": True}}}
    assert minopt.from_config({"name": "adamw", "args": args}) == minopt.adamw(
        0.1, mask={"w": True}
    )


def test_nesting_has_a_limit():
    deep = functools.reduce(lambda opt, _: minopt.unfused(opt), range(30), SGD)
    config = minopt.get_config(deep)
    assert minopt.from_config(config) == deep
    with pytest.raises(ValueError, match="32 levels"):
        minopt.get_config(minopt.unfused(deep))
    del config["version"]
    for _ in range(5000):
        config = {"name": "unfused", "args": {"opt": config}}
    with pytest.raises(ValueError, match="32 levels"):
        minopt.from_config(config)


def test_a_mutated_config_gives_a_triple_or_a_plain_error():
    junk = [
        None,
        True,
        -1,
        10**400,
        1e308,
        "",
        "adam",
        "f8,(",
        [],
        [[]],
        {},
        {"float": "nan"},
        {"name": []},
        {"tuple": 1},
        {"dict": [[[], 1]]},
        {"dict": [1]},
        {"array": [1, [2]], "dtype": "float32"},
        {"array": 0, "dtype": "V999999999"},
        {"function": {"name": "sgd"}},
        {"name": "frozen"},
    ]
    configs = [
        minopt.get_config(make(minopt.join_schedules([0.1, 0.2], [3]))) for make in ALL.values()
    ]
    rng, refused = np.random.default_rng(0), 0

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    for _ in range(2000):
        config = copy.deepcopy(configs[rng.integers(len(configs))])
        found = list(places(config))
        node, key = found[rng.integers(len(found))]
        node[key] = junk[rng.integers(len(junk))]
        try:
            assert isinstance(minopt.from_config(config, CUSTOM), minopt.Optimizer)
        except (TypeError, ValueError):
            refused += 1
    assert 1000 < refused < 2000


def test_two_functions_of_one_name_are_refused():
    def make(value):
        def schedule(i):
            return value

        return schedule

    with pytest.raises(ValueError, match="both called 'schedule'"):
        minopt.get_config(minopt.momentum(make(0.1), make(0.9)))


def test_a_name_both_built_in_and_custom_is_ambiguous_unless_marked():
    written, custom = {"name": "sgd", "args": {"step_size": 0.1}}, {"sgd": heavy_ball}
    with pytest.raises(ValueError, match="'sgd' is ambiguous"):
        minopt.from_config(written, custom)
    assert minopt.from_config(written | {"custom": True}, custom) == heavy_ball(0.1)
    assert minopt.from_config(written | {"custom": False}, custom) == SGD
    assert minopt.from_config(minopt.get_config(SGD), custom) == SGD


def test_a_rule_that_borrows_a_built_ins_name_does_not_replace_it():
    @minopt.optimizer
    @functools.wraps(minopt.sgd)
    def mine(step_size):
        return heavy_ball.__wrapped__(step_size)

    assert minopt.from_config(minopt.get_config(SGD)) == SGD != mine(0.1)
    assert minopt.get_config(mine(0.1))["custom"]


@pytest.mark.parametrize("dtype", [jnp.float32, np.float16, np.dtype("int8"), jnp.bfloat16])
def test_a_users_dtype_argument_survives(dtype):
    @minopt.optimizer(slots=("params",))
    def typed(dtype):
        return lambda x: x, lambda i, g, x: x - g.astype(dtype), lambda x: x

    config = json.loads(json.dumps(minopt.get_config(typed(dtype))))
    assert minopt.from_config(config, {"typed": typed}) == typed(dtype)


def config(name, **arguments):
    return {"name": name, "args": arguments}


@pytest.mark.parametrize(
    ("old", "meaning"),
    [
        (config("muon", step_size=0.1), minopt.muon(0.1, axes="*")),
        (
            config("decayed", inner=config("soap", step_size=0.1, axes=None), decay=0.1),
            minopt.decayed(minopt.soap(0.1, axes="*"), 0.1, coupled=False),
        ),
        (
            config("clipped", inner=config("sgd", step_size=1.0), value=0),
            minopt.clipped(minopt.sgd(1.0), value=minopt.constant(0.0)),
        ),
        (
            config("polynomial_decay", step_size=1, decay_steps=0.5, final_step_size=2),
            minopt.polynomial_decay(1, 1, 2),
        ),
        (
            config("by_path", patterns=[["a|b", 1], ["(?i)c|d", 2], ["(e|f)", 3]]),
            minopt.by_path({"(?:a|b)": 1, "(?i)(?:c|d)": 2, "(e|f)": 3}),
        ),
    ],
)
def test_an_old_config_keeps_its_meaning(old, meaning):
    assert minopt.from_config(old | {"version": 1}) == meaning


def test_a_config_without_a_version_is_a_new_one_and_may_hold_a_stored_one():
    assert minopt.from_config(config("muon", step_size=0.1)) == minopt.muon(0.1)
    with pytest.raises(TypeError, match="which decay is meant"):
        minopt.from_config(config("decayed", inner=minopt.get_config(minopt.sgd(1.0)), decay=0.1))
    assert minopt.from_config(
        config("guarded", inner=minopt.get_config(minopt.sgd(1.0)))
    ) == minopt.guarded(minopt.sgd(1.0))
    old = config("muon", step_size=0.1) | {"version": 1}
    assert minopt.from_config(config("guarded", inner=old)) == minopt.guarded(
        minopt.muon(0.1, axes="*")
    )
