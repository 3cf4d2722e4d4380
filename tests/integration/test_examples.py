"""The examples, run as scripts or, where that would take minutes, on smaller models."""

import re
import runpy

import fine_tune_gpt2
import gpt2
import jax
import lora
import numpy as np
import pretrain
import pytest
import tuned
from catalog import ROOT, RULES, finish, python
from char_model import init, load_text, stacked, windows

import minopt


def test_the_demo_offers_every_rule():
    from digits import SETTINGS

    assert set(SETTINGS) == set(RULES)


@pytest.mark.parametrize(
    ("name", "least_accuracy", "expected"),
    [
        ("digits", 96, "digits.png"),
        ("recipes", 94, r"(accuracy: 9[3-9].*){5}"),
        ("sharded", 95, "holds 2[5-7]%"),
        ("word_vectors", None, r"4.159 to [23]\..*Near true: .*false"),
    ],
)
@pytest.mark.sampled(0)
def test_an_example_script_reaches_its_result(
    name, least_accuracy, expected, tmp_path, monkeypatch, capsys
):
    script = ROOT / "examples" / f"{name}.py"
    if name != "recipes":  # These start with one device, and need optimized machine code.
        output = finish(python(script, cwd=tmp_path, env={"XLA_FLAGS": ""}))
    else:  # A process of their own would spend much of its time on imports.
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")
        output = capsys.readouterr().out
    assert re.search(expected, output, re.DOTALL), output
    if least_accuracy:
        assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) >= least_accuracy


@pytest.mark.parametrize("name", ["adamw", *tuned.RULES])
@pytest.mark.sampled(2)
def test_pretraining_compares_rules(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("char_model.init", lambda seed: init(seed, layers=1, width=8))
    pretrain.compare([name], 4)
    loss = re.search(f"{name}: held-out loss (.*)", capsys.readouterr().out)[1]
    assert float(loss) < 4.85 and (tmp_path / "out/rules.png").exists()


@pytest.mark.sampled(0)
def test_pretraining_a_stack_gives_the_lists_losses():
    params = init(seed=0, width=16)
    (loss, log), (want, _) = (
        pretrain.train(stacked(params), "bio", 6),
        pretrain.train(params, "io", 6),
    )
    assert loss == pytest.approx(want, rel=1e-3) and loss < log[0]["loss"] - 0.2
    assert [entry["beta"] for entry in log[:2]] == pytest.approx([0.85, 0.95])


@pytest.mark.sampled(0)
def test_fine_tuning_a_tiny_random_model_lowers_its_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(gpt2, "HEAD_SIZE", 8)
    params = gpt2.from_arrays(gpt2.random_arrays(depth=3, width=16, vocabulary=128, positions=64))
    training, held_out = load_text()
    curve = fine_tune_gpt2.fine_tune(
        params, training, windows(held_out, 8, 0), 12, lambda rule: rule, tmp_path / "run"
    )
    assert list(curve) == [0, 6, 7, 8, 9, 10, 12]
    assert np.all(np.diff(list(curve.values())) < 0)


def test_lora_on_a_tiny_random_model_saves_only_its_adapters(tmp_path, monkeypatch):
    monkeypatch.setattr(gpt2, "HEAD_SIZE", 8)
    base = gpt2.from_arrays(gpt2.random_arrays(depth=1, width=16, vocabulary=128, positions=64))
    start, (text, _), file = lora.with_adapters(base), load_text(), tmp_path / "run"
    lora.train(start, text, 6, file)
    assert not [name for name in np.load(file) if "base" in name]
    end, loss = minopt.load_params(file, start), jax.jit(lora.loss)
    before, after = (loss(x["adapters"], x["base"], windows(text, 8, 0)) for x in (start, end))
    assert after < before and len(set(lora.generate(end, np.array([1, 2]), 3))) == 5


def test_a_failed_download_says_what_to_do(monkeypatch):
    def refuse(*arguments):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(SystemExit, match="(?s)Could not download distilbert/distilgpt2.*no route"):
        gpt2.download()
