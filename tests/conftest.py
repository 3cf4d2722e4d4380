"""Chooses the device and the tests to run on it, and holds the fixtures that all tests share."""

import contextlib
import gc
import importlib
import os

import jax
import jaxlib.version
import pytest
from sampling import sample

gc.set_threshold(100_000)  # Tracing makes many objects, and looking for cycles that often is slow.
pytest.register_assert_rewrite("catalog")


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        action="store_true",
        help="run only a few cases of the tests that are marked `sampled`",
    )
    parser.addoption(
        "--skipped",
        action="store_true",
        help="run only what the last run skipped, which may have had another Python",
    )
    parser.addoption(
        "--accelerator",
        choices=["imitation", "h100", "device"],
        default="imitation",
        help="what runs the tests of tests/accelerator: an imitation on the CPU, the H100 "
        "compiler's program on the CPU, or JAX's default device, which runs all numerical tests",
    )


def use_four_cpu_devices():
    """Must run before JAX starts a backend. Processes that tests start inherit it."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    # The tests' time goes into compiling tiny programs, so their machine code is left unoptimized.
    os.environ["XLA_FLAGS"] = (
        "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
        "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    )
    # XLA aborts on a flag that it does not know, and this one is gone by jaxlib 0.12.
    if jaxlib.version.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def keep_compiled_programs(folder):
    """Much of the tests' time goes into compiling, so later runs read the programs from there."""
    options = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


def pytest_configure(config):
    if config.getoption("--accelerator") != "device":
        use_four_cpu_devices()
    if config.getoption("--accelerator") == "imitation":
        keep_compiled_programs(config.rootpath / ".jax_cache")


def pytest_collection_modifyitems(config, items):
    kept = items
    if config.getoption("--accelerator") == "device":
        kept = [item for item in kept if item.get_closest_marker("numerical")]
    if config.getoption("--sample"):
        kept = sample(kept)
    if config.getoption("--skipped"):
        skipped = set(config.cache.get("minopt/skipped", []))
        kept = [item for item in kept if skipped & {node.nodeid for node in item.listchain()}]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache"):
        skipped = terminalreporter.stats.get("skipped", [])
        config.cache.set("minopt/skipped", [report.nodeid for report in skipped])


def pytest_sessionfinish(session, exitstatus):
    if session.config.getoption("--skipped") and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


@pytest.fixture
def accelerator_jit(request):
    """`jax.jit` as an accelerator runs it. Which one is the choice of `--accelerator`."""
    name = request.config.getoption("--accelerator")
    return jax.jit if name == "device" else importlib.import_module(name).jit


@pytest.fixture(autouse=True)
def exact_products(request):
    """On a device, only the tests of `accelerator_jit` allow for its shortened products."""
    on_device = request.config.getoption("--accelerator") == "device"
    is_exact = on_device and "accelerator_jit" not in request.fixturenames
    with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
        yield


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.clear_event_listeners()


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    yield
    jax.clear_caches()  # Thousands of live executables exhaust a process's memory maps.
