"""A training process that is killed and started again ends as a run that was left alone."""

import sys
import time
from pathlib import Path

import jax
import pytest
from catalog import python
from common import Classifier, batch_at, digits

import minopt

STEPS = 900
MODEL = Classifier(64)
OPT = minopt.accumulate(minopt.adam(minopt.cosine_decay(1e-2, STEPS // 3)), 3)


def train(checkpoint: Path, on_save=lambda step: None):
    """Loads if there is a file, and saves the next step to run."""
    training, _ = digits()
    step = minopt.make_step(OPT, MODEL.loss)
    state, start = OPT.init_fn(MODEL.init(jax.random.key(0))), 0
    if checkpoint.exists():
        state, start = minopt.load(checkpoint, like=state)
    for i in range(start, STEPS):
        _, state = step(i, state, *batch_at(i, training))
        if (i + 1) % 100 == 0:
            minopt.save(checkpoint, state, i + 1)
            on_save(i + 1)
    return start, state


@pytest.mark.sampled(0)
def test_a_killed_run_goes_on_from_its_checkpoint(tmp_path):
    with python(__file__, tmp_path / "killed") as child:
        assert child.stdout.readline(), child.stderr.read()
        child.kill()
    (start, resumed), (_, untouched) = train(tmp_path / "killed"), train(tmp_path / "untouched")
    assert 0 < start < STEPS and resumed == untouched


if __name__ == "__main__":  # It waits after its second save, so that it cannot finish.
    train(Path(sys.argv[1]), lambda step: step == 200 and (print(step, flush=True), time.sleep(60)))
