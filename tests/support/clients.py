"""Imports the libraries that minopt is tested with, and survives one that the newest JAX breaks.

On Python 3.11, setup.cfg holds each at a version that works, so nothing may skip there.
"""

import functools
import importlib
import subprocess
import sys

import pytest

CLIENTS = ("equinox", "flax", "numpyro", "optax", "orbax")
MAY_SKIP = sys.version_info >= (3, 12)


class Broken:
    """Stands for a module, and skips each test that touches it."""

    def __init__(self, reason):
        self._reason = reason

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # pytest's own questions.
            raise AttributeError(name)
        pytest.skip(self._reason, allow_module_level=True)


@functools.cache
def client(name):
    """The module `name`, or a `Broken` if it cannot be imported even without minopt."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        alone = subprocess.run([sys.executable, "-c", f"import {name}"], capture_output=True)
        if not MAY_SKIP or name.split(".")[0] not in CLIENTS or alone.returncode == 0:
            raise
        return Broken(f"{name} cannot be imported, even without minopt: {error!r}")


def require(name):
    """Skips the rest of this test if the client `name` is broken."""
    if isinstance(module := client(name), Broken):
        pytest.skip(module._reason)
