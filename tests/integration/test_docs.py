"""Code in the docstrings, the README and the manual runs."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from catalog import ROOT, set_mesh
from clients import CLIENTS, require

import minopt

MODULES = [found.name for found in pkgutil.walk_packages(minopt.__path__, "minopt.")]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("benchmarks/*.md"))


PUBLIC = {
    name: getattr(module, name)
    for module in (minopt, minopt.meta, minopt.interop)
    for name in module.__all__
}
PUBLIC |= {
    f"{part}.{name}": value
    for part in ("losses", "tasks")
    for name, value in vars(PUBLIC[part]).items()
    if not name.startswith("_") and getattr(value, "__module__", "").endswith(part)
}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
REFERENCE = (ROOT / "docs" / "reference.md").read_text()


@pytest.mark.parametrize("module", MODULES)
def test_every_example_in_a_docstring_runs(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "minopt": minopt, "__name__": "example"}
    if "interop" in module or module.endswith("trees"):
        require("optax")
    # doctest's own finder would pass over a function that gives a public module for its own.
    source = Path(importlib.import_module(module).__file__).read_text()
    holders = ast.Module | ast.ClassDef | ast.FunctionDef
    texts = [ast.get_docstring(n) for n in ast.walk(ast.parse(source)) if isinstance(n, holders)]
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for text in filter(None, texts):
        runner.run(parser.get_doctest(text, dict(names), module, None, 0))
    assert (runner.failures, runner.tries) == (0, source.count(">>> "))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_has_every_argument_and_an_example(name):
    prose, *examples = FUNCTIONS[name].__doc__.split(">>>")
    signature = inspect.signature(FUNCTIONS[name])
    assert [argument for argument in signature.parameters if argument not in prose] == []
    assert examples and not re.search("Stage|Node|Inner|Recipe", str(signature))


def written(name):
    """A function's signature as the manual writes it: no types, and defaults by name."""
    signature = inspect.signature(FUNCTIONS[name])
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature(parameters))
    for label, default in (
        FUNCTIONS | {"jax.remat": jax.remat, "float32": jnp.float32, "...": ...}
    ).items():
        text = text.replace(repr(default), label)
    return name + text.replace("'", '"')


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_has_the_true_signature(name):
    assert f"`{written(name)}`" in REFERENCE


def imported(block):
    """The client modules that a block imports."""
    names = re.findall(r"^(?:import|from) ([\w.]+)", block, re.MULTILINE)
    for parts in re.findall(r"^from flax import (.*)", block, re.MULTILINE):
        names += [f"flax.{part}" for part in parts.split(", ")]
    return [name for name in names if name.split(".")[0] in CLIENTS]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.sampled(3)
def test_the_code_on_a_page_of_the_manual_runs(page, tmp_path, monkeypatch, capsys):
    """A page's blocks run in order as one program, with their own assertions.

    A block of text shows what the program has printed last.
    """
    text, module = page.read_text(), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setattr(jax, "set_mesh", set_mesh, raising=False)
    for language, block in re.findall(r"```(python|text)\n(.*?)```", text, re.DOTALL):
        if language == "text":
            assert capsys.readouterr().out.endswith(block)
            continue
        for name in imported(block):
            require(name)  # The rest of the page may need what this block makes.
        exec(compile(block, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_on_a_page_has_a_target(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


def test_the_reference_has_every_public_name():
    names = [*PUBLIC, *minopt.kit.__all__, *minopt.kit.ops.__all__]
    assert [name for name in names if not re.search(rf"`[\w.@]*\b{name}\b", REFERENCE)] == []
