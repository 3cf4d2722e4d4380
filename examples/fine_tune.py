"""Pretrains on the digits 0 to 4, then fine-tunes on all ten through a batch of NaN."""

import jax
import numpy as np
from common import Classifier, batch_at, digits

import minopt

UPDATES, MICRO_BATCHES = 400, 4

# The first layer is frozen, and biases do not decay. A stax layer is a pair (weights, biases).
labels = minopt.by_path({"^0/": "frozen", "/0$": "weights", "/1$": "biases"})


def main():
    training, held_out = digits()
    model = Classifier(128, 64)

    opt = minopt.adam(3e-3)
    step, state = minopt.make_step(opt, model.loss), opt.init_fn(model.init(jax.random.key(0)))
    first_five = [array[training[1] < 5] for array in training]
    for i in range(300):
        _, state = step(i, state, *batch_at(i, first_five))
    pretrained = opt.params_fn(state)
    print(f"After pretraining: {model.accuracy(pretrained, *held_out):.1%}")

    # Inside accumulate, a schedule counts updates, not micro-batches.
    schedule = minopt.warmup(minopt.cosine_decay(1e-2, UPDATES - 20), 20)
    groups = {
        "frozen": minopt.frozen(),
        "weights": minopt.adamw(schedule, weight_decay=0.05),
        "biases": minopt.adam(schedule),
    }
    inner = minopt.clipped(minopt.partition(groups, labels), global_norm=1.0)
    opt = minopt.accumulate(inner, MICRO_BATCHES, skip=minopt.skip_not_finite)

    step, state = minopt.make_step(opt, model.loss), opt.init_fn(pretrained)
    for i in range(UPDATES * MICRO_BATCHES + 1):
        images, targets = batch_at(i, training, size=16)
        _, state = step(i, state, images * np.nan if i == 500 else images, targets)
        if (report := minopt.counters(state))["should_skip"]:
            print(f"Skipped batch {i}: {report['num_not_finite']} values were not finite")

    params = opt.params_fn(state)
    print("Frozen layer unchanged:", all(map(np.array_equal, params[0], pretrained[0])))
    print(f"Held-out accuracy: {model.accuracy(params, *held_out):.1%}")


if __name__ == "__main__":
    main()
