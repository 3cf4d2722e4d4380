"""Code in the docstrings, the README and the manual runs."""

import doctest
import importlib
import pkgutil
import re
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from catalog import ROOT

import minopt

MODULES = [found.name for found in pkgutil.walk_packages(minopt.__path__, "minopt.")]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_docstrings():
    names = {"jax": jax, "jnp": jnp, "minopt": minopt, "__name__": "example"}
    results = [doctest.testmod(importlib.import_module(name), globs=names) for name in MODULES]
    assert sum(r.failed for r in results) == 0 < sum(r.attempted for r in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    """A page's blocks run in order as one program, with their own assertions."""
    text, module = page.read_text(), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page.name, "exec"), vars(module))
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    names = [*minopt.__all__, *minopt.meta.__all__, *minopt.interop.__all__]
    assert [name for name in names if not re.search(rf"`[\w.@]*\b{name}\b", text)] == []
