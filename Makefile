PYTHON ?= python3
NEWEST_PYTHON ?= $(shell .ci/newest-python)
OLDEST_JAX := 0.7.0
BIN := .venv/bin

.PHONY: demo test lint test-oldest test-newest bench bench-more accelerators

demo: .venv/examples.installed
	$(BIN)/python examples/digits.py

# The slowest tests run a sample of their cases here, and all in test-oldest and test-newest.
test: .venv/test.installed
	$(BIN)/pytest -q --sample -n auto --maxprocesses 8 --dist worksteal

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# pip picks the client libraries' newest releases that accept this JAX.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -e ".[test]" jax==$(OLDEST_JAX) jaxlib==$(OLDEST_JAX)
	.venv-oldest/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-newest:
	@test -n "$(NEWEST_PYTHON)" || { echo "The newest JAX needs Python 3.12 or later:" \
		"put one on PATH or in pyenv, or set NEWEST_PYTHON."; exit 1; }
	test -x .venv-newest/bin/python || "$(NEWEST_PYTHON)" -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade --upgrade-strategy eager -e ".[test]"
	.venv-newest/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal

bench: .venv/test.installed
	$(BIN)/python benchmarks/speed.py $(ONLY)

bench-more: .venv/test.installed
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/matrices.py
	$(BIN)/python benchmarks/sparse.py
	$(BIN)/python benchmarks/unroll.py
	$(BIN)/python benchmarks/online_memory.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/rules.py
	$(BIN)/python benchmarks/quality.py

# The TPU compiler would ask the network about its host, so it gets none.
accelerators: .venv-accelerators/installed
	unshare --map-root-user -n .venv-accelerators/bin/python benchmarks/accelerators.py $(ONLY)

.venv-accelerators/installed: benchmarks/accelerator_requirements.txt
	$(PYTHON) -m venv .venv-accelerators
	.venv-accelerators/bin/pip install -q -r $< -e .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
