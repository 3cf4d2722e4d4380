"""The benchmark of the time to a loss: its searches, and the runs that it compares."""

import json
import math
import types

import pytest
import time_to_loss
import training
import tune_rules
import tuned
from catalog import assert_close, assert_same_bits
from char_model import init


@pytest.mark.parametrize("needed", [150, 280, 300, 450, math.inf])
def test_the_search_finds_the_length_that_ends_at_the_target(needed):
    run = types.SimpleNamespace(name="record", loss=lambda _, steps: min(needed, 5000) - steps)
    fewest, length = time_to_loss.fewest_steps(run, target=0)
    assert fewest == pytest.approx(needed) and (needed <= length or needed == math.inf)


def test_tuning_walks_each_setting_to_its_best_in_the_runs_that_it_is_given(tmp_path, monkeypatch):
    tried = []

    def run(name, s, seed):
        tried.append(s)
        distance = abs(s["step_size"] - 2.25) + abs(s["b1"] - 0.7)
        return types.SimpleNamespace(loss=lambda count, steps: distance)

    monkeypatch.setattr(tune_rules, "Run", run)
    monkeypatch.setattr(tune_rules, "LOG", tmp_path / "log")
    monkeypatch.setitem(tune_rules.STARTS, "muon", {"step_size": 1.0, "b1": 0.8})
    tune_rules.tune("muon", 3)
    assert tune_rules.tune("muon", 7) == {"step_size": 2.25, "b1": 0.7}
    assert len(tried) == len(set(map(json.dumps, tried))) == 7


@pytest.fixture
def tiny_model(monkeypatch):
    monkeypatch.setattr("char_model.init", lambda seed: init(seed, layers=1, width=8))
    monkeypatch.setattr(training, "BATCH", 1)
    monkeypatch.setattr(training, "STRIDE", 2)


def test_a_run_that_shares_its_first_steps_ends_as_a_run_of_its_own(tiny_model):
    shared, alone = (training.Run("muon", tuned.settings("muon"), 1) for _ in range(2))
    shared.state(16, 16)
    assert_same_bits(shared.state(10, 10)[0], alone.state(10, 10)[0])


def test_optaxs_muon_is_given_the_same_recipe(tiny_model):
    ours, theirs = (training.Run(n, tuned.settings("muon"), 1) for n in ("muon", "optax_muon"))
    assert_close(theirs.state(4, 4)[0], ours.state(4, 4)[0], 2e-3)
    assert theirs.loss(4, 4) == pytest.approx(ours.loss(4, 4), abs=1e-4)
