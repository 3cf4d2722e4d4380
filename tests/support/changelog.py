"""The changelog's code, for tests that run an upgrade step as it is written."""

import functools
import re
import types

from catalog import ROOT
from clients import require

import minopt

TEXT = (ROOT / "CHANGELOG.md").read_text()


def step(code, **names):
    """Runs a line of the changelog. The result is its value, or the `state` that it assigns."""
    assert f"`{code}`" in TEXT
    namespace = vars(minopt) | vars(minopt.interop) | {"minopt": minopt} | names
    return eval(code.removeprefix("state = "), namespace)


@functools.cache
def functions():
    """What the changelog's blocks define."""
    require("flax.nnx")
    module = types.ModuleType("changelog")
    exec("".join(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)), vars(module))
    return module
