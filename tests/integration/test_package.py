"""The package's imports."""

import ast
import sys

from catalog import ROOT


def test_imports_need_only_jax_and_numpy_and_nothing_private():
    for file in (ROOT / "minopt").rglob("*.py"):
        source = file.read_text()
        assert "jax._src" not in source
        assert "example_libraries" not in source or file.name == "interop.py"
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import) or (
                isinstance(node, ast.ImportFrom) and not node.level
            ):
                name = getattr(node, "module", None) or node.names[0].name
                assert name.split(".")[0] in {"jax", "numpy", *sys.stdlib_module_names}, file


def in_order(names):
    return names.split()


LAYERS = in_order(
    "_base _state _recipes _lift _hyperparams _schedules kit _rules _wrappers _tools "
    "_serialization _released meta interop"
)


def test_imports_run_one_way():
    def rank(parts):
        return LAYERS.index(parts[0])

    for file in set(ROOT.glob("minopt/**/*.py")) - set(ROOT.glob("minopt/**/__init__.py")):
        parts = file.relative_to(ROOT / "minopt").with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = parts[: -node.level] + tuple(node.module.split(".") if node.module else ())
                if base:  # Else it is the public API, which only the last two layers use.
                    targets = [(*base, alias.name) for alias in node.names]
                    assert all(rank(target) <= rank(parts) for target in targets), file
                else:
                    assert parts[0] in LAYERS[-2:], file
