"""The package's imports."""

import ast
import re
import sys

from catalog import ROOT, finish, python

import minopt


def test_imports_need_only_jax_and_numpy_and_nothing_private():
    for file in (ROOT / "minopt").rglob("*.py"):
        source = file.read_text()
        assert "jax._src" not in source
        assert "example_libraries" not in source or file.name == "_numpyro.py"
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import) or (
                isinstance(node, ast.ImportFrom) and not node.level
            ):
                name = getattr(node, "module", None) or node.names[0].name
                assert name.split(".")[0] in {"jax", "minopt", "numpy", *sys.stdlib_module_names}, (
                    file
                )


def test_making_an_optimizer_starts_no_backend():
    """Else a program could not make one before it calls `jax.distributed.initialize`."""
    program = "import catalog; print(len([make(0.1) for make in catalog.ALL.values()]))"
    assert int(finish(python("-c", program, env={"JAX_PLATFORMS": "no_such_backend"}))) > 30


def in_order(names):
    return names.split()


LAYERS = in_order(
    "_numerics _matrices _state _arguments _stages _triple kit _rules _wrappers _stage_wrappers "
    "_lbfgs _inspect _carry_over interop _pickle_names _storage meta"
)


def test_imports_run_one_way():
    def rank(parts):
        return LAYERS.index(parts[0])

    for file in set(ROOT.glob("minopt/**/*.py")) - set(ROOT.glob("minopt/**/__init__.py")):
        parts = file.relative_to(ROOT / "minopt").with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("minopt"):
                assert rank(parts) > rank(["kit"]) and ast.unparse(node) in KIT_IMPORTS, file
            elif isinstance(node, ast.ImportFrom) and node.level:
                base = parts[: -node.level] + tuple(node.module.split(".") if node.module else ())
                targets = [(*base, alias.name) for alias in node.names]
                if all(target[0] in LAYERS for target in targets):
                    assert all(rank(target) <= rank(parts) for target in targets), file
                else:  # It is the public API.
                    assert parts[0] == "meta", file


KIT_IMPORTS = "from minopt import kit", "from minopt.kit import ops"


def test_rules_and_wrappers_are_written_with_the_kit_alone():
    for file in [*ROOT.glob("minopt/_rules/*.py"), *ROOT.glob("minopt/_wrappers/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level == 1, file
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("minopt"):
                assert ast.unparse(node) in KIT_IMPORTS, file
            elif isinstance(node, ast.Attribute):
                module = {"kit": minopt.kit, "ops": minopt.kit.ops}.get(ast.unparse(node.value))
                # `_update_if` computes what `ops.when` would, and only saves memory under optax.
                is_private = re.match("_[^_]", node.attr) and node.attr != "_update_if"
                assert node.attr in module.__all__ if module else not is_private, file


def test_no_generic_code_names_a_rule_or_a_wrapper():
    makers = {name for name in minopt.__all__ if hasattr(getattr(minopt, name), "_maker")}
    folders = "_numerics _state _stages _triple _inspect _carry_over _storage"
    files = [f for name in in_order(folders) for f in ROOT.glob(f"minopt/{name}/[a-z]*.py")]
    files.remove(ROOT / "minopt/_storage/migrations.py")  # It knows what each once stored.
    for file in [*files, ROOT / "minopt/_stage_wrappers/compact.py"]:
        texts = {n.value for n in ast.walk(ast.parse(file.read_text())) if type(n) is ast.Constant}
        assert not texts & {"mini_step", "should_skip", "gradient_step", "axis_name"}, file
        assert not texts & makers - {"adjustable", "frozen", "given"}, file  # Also fields' names.


def test_at_most_four_warnings_remain():
    assert sum(f.read_text().count("warnings.warn(") for f in ROOT.glob("minopt/**/*.py")) <= 4
