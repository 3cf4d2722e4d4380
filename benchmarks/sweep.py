"""Whole training steps with and without shared buffers, by leaf size.

This is how the size limit for sharing is chosen. It changes that private constant.
"""

import functools
import math
from typing import Any

import harness
import models
from peers import contender

import minopt
from minopt._state import layout


def with_limit(limit: float, model: models.Model) -> Any:
    layout.SHARE_LIMIT = limit
    return contender(minopt.adam(1e-3), *model)


if __name__ == "__main__":
    harness.print_machine()
    harness.header("Matrix size", "Shared", "Alone", "Alone over shared")
    for width in (32, 64, 90, 128, 181, 256):
        model = models.residual(layers=20, width=width)
        limits = {"shared": math.inf, "alone": width}  # Vectors share a buffer in both.
        makers = {name: functools.partial(with_limit, x, model) for name, x in limits.items()}
        shared, alone = (r.step for r in harness.race(makers, first_calls=1, rounds=31).values())
        harness.row(
            [width**2, harness.seconds(shared), harness.seconds(alone), f"{alone / shared:.2f}"]
        )
