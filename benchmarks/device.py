"""Checks minopt on your own GPU or TPU: first its results, and then its speed beside optax.

Run it with the Python whose JAX sees the device. It needs `pytest` and `optax` there.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/accelerator",
    "tests/rules/test_classic_rules.py",
    "tests/rules/test_newer_rules.py",
    "tests/wrappers/test_wrappers.py",
]


def run_tests() -> int:
    """In a process of its own, which gives the device back before anything is timed."""
    env = dict(os.environ)
    if platforms := env.get("JAX_PLATFORMS"):  # Some tests compare with the CPU's result.
        env["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*platforms.split(","), "cpu"]))
    command = [sys.executable, "-m", "pytest", "-q", "--accelerator=device", "--sample", *TESTS]
    return subprocess.run(command, cwd=ROOT, env=env).returncode


def cases() -> dict[str, tuple[Any, Any, Any]]:
    """minopt's triple, optax's, and the parameters."""
    import models
    import optax
    from accelerator_cases import with_master_weights
    from peers import optax_triple

    import minopt

    adamw, tx = minopt.adamw(1e-3), optax.adamw(1e-3)
    clipped = minopt.clipped(adamw, global_norm=1.0)
    clipped_tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    params = models.transformer()
    half = optax.tree_utils.tree_cast(params, "bfloat16")
    as_in_flax = optax_triple(minopt.interop.to_optax(adamw))
    return {
        "AdamW": (adamw, optax_triple(tx), params),
        "AdamW, 200 small leaves": (adamw, optax_triple(tx), models.many_leaves(200)),
        "AdamW, bfloat16 with master copies": (adamw, with_master_weights(tx), half),
        "AdamW, `to_optax`": (as_in_flax, optax_triple(tx), params),
        "`guarded(clipped(...))`": (
            minopt.guarded(clipped),
            optax_triple(optax.apply_if_finite(clipped_tx, 10)),
            params,
        ),
        "`accumulate` 8": (
            minopt.accumulate(adamw, 8),
            optax_triple(optax.MultiSteps(tx, 8)),
            params,
        ),
        "Muon, one block": (
            minopt.muon(1e-3, axes="*"),
            optax_triple(optax.contrib.muon(1e-3)),
            params[2:14],
        ),
    }


def time_cases() -> None:
    import harness
    from peers import contender

    harness.print_machine("optax")
    print("The parameters are a transformer's 11.7M, unless others are named.")
    harness.header("Update", "minopt", "optax", "optax's time over minopt's")
    for name, (ours, theirs, params) in cases().items():
        makers = {
            "minopt": functools.partial(contender, ours, params),
            "optax": functools.partial(contender, theirs, params),
        }
        times = [r.step for r in harness.race(makers, period=8, first_calls=1, rounds=7).values()]
        harness.row([name, *map(harness.seconds, times), f"{times[1] / times[0]:.2f}"])


if __name__ == "__main__":
    if missing := [n for n in ("jax", "optax", "pytest") if not importlib.util.find_spec(n)]:
        sys.exit(f"{sys.executable} lacks what this check needs: pip install {' '.join(missing)}")
    sys.path.insert(0, str(ROOT))  # The tests use this clone's minopt too.
    failed = run_tests()
    time_cases()
    sys.exit("Some tests failed on this device: see above." if failed else 0)
