import gc
import itertools
import os

import jaxlib.version

# Set before JAX starts; processes that tests start inherit it. The tests' time goes into
# compiling tiny programs, so their machine code is left unoptimized.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
)
# XLA aborts on a flag that it does not know, and this one is gone by jaxlib 0.12.
if jaxlib.version.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax  # noqa: E402
import pytest  # noqa: E402

gc.set_threshold(100_000)  # Tracing makes many objects, and looking for cycles that often is slow.
pytest.register_assert_rewrite("catalog")


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="leave out most cases of sampled tests")


def pytest_collection_modifyitems(config, items):
    """Keeps every fourth case. Each test starts at another, so that they cover different rules."""
    if not config.getoption("--sample"):
        return
    marked = [item for item in items if item.get_closest_marker("sampled")]
    dropped = []
    for start, (_, cases) in enumerate(itertools.groupby(marked, lambda item: item.originalname)):
        dropped += [case for n, case in enumerate(cases, start) if n % 4]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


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
