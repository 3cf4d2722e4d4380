"""Kills a training process, starts it again, and compares with a run left alone."""

import subprocess
import sys
from pathlib import Path

import jax
from common import Classifier, batch_at, digits, output

import minopt

STEPS = 3000
MODEL = Classifier(64)
OPT = minopt.accumulate(minopt.adam(minopt.cosine_decay(1e-2, STEPS // 3)), 3)


def train(checkpoint: Path, on_save=lambda step: None):
    """The pattern to copy: load if there is a file, and save the next step to run."""
    training, _ = digits()
    step = minopt.make_step(OPT, MODEL.loss)
    state, start = OPT.init_fn(MODEL.init(jax.random.key(0))), 0
    if checkpoint.exists():
        state, start = minopt.load(checkpoint, like=state)
        print(f"Resuming at step {start}")
    for i in range(start, STEPS):
        _, state = step(i, state, *batch_at(i, training))
        if (i + 1) % 100 == 0:
            minopt.save(checkpoint, state, i + 1)
            on_save(i + 1)
    return state


def main():
    interrupted, untouched = output("interrupted.npz"), output("untouched.npz")
    interrupted.unlink(missing_ok=True)
    untouched.unlink(missing_ok=True)
    command = [sys.executable, "-u", __file__, str(interrupted)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            if int(line) == 1000:
                child.kill()
                print("Killed the training process")
                break
    print("Same state as the run left alone:", train(interrupted) == train(untouched))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]), on_save=print)
    else:
        main()
