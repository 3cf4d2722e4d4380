PYTHON ?= python3
NEWEST_PYTHON ?= $(shell .ci/newest-python)
OLDEST_JAX := 0.7.0
BIN := .venv/bin
IN_PARALLEL := -n auto --maxprocesses 8 --dist worksteal
# The TPU compiler would ask the network about its host, so the compilers get none.
COMPILERS := TF_CPP_MIN_LOG_LEVEL=2 unshare --map-root-user -n .venv-accelerators/bin/python

.PHONY: demo test test-all lint docs test-oldest test-newest test-h100 check-device bench bench-more accelerators

demo: .venv/examples.installed
	$(BIN)/python examples/digits.py

# This runs every test, but only a few cases of the slow ones. The other test targets run them all.
test: .venv/test.installed
	$(BIN)/pytest -q --sample $(IN_PARALLEL)

test-all: .venv/test.installed
	$(BIN)/pytest -q $(IN_PARALLEL) $(ONLY)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# This starts afresh, since Sphinx checks only the links of the pages that it builds.
# Any warning, such as that of a broken link or anchor, fails the build.
docs: .venv/docs.installed
	rm -rf build/pages build/site
	$(BIN)/python docs/site/collect.py build/pages
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site \
		--doctree-dir build/pages/.doctrees build/pages build/site
	@echo "Open build/site/index.html"

# pip picks the client libraries' newest releases that accept this JAX.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -e ".[test]" jax==$(OLDEST_JAX) jaxlib==$(OLDEST_JAX)
	.venv-oldest/bin/pytest -q $(IN_PARALLEL)

test-newest:
	@test -n "$(NEWEST_PYTHON)" || { echo "The newest JAX needs Python 3.12 or later:" \
		"put one on PATH or in pyenv, or set NEWEST_PYTHON."; exit 1; }
	test -x .venv-newest/bin/python || "$(NEWEST_PYTHON)" -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade --upgrade-strategy eager -e ".[test]"
	.venv-newest/bin/pytest -q $(IN_PARALLEL)

test-h100: .venv-accelerators/installed
	$(COMPILERS) -m pytest -q --accelerator=h100 -m numerical $(IN_PARALLEL) tests/accelerator

# This installs nothing. It uses your own Python, whose JAX sees your GPU or TPU.
check-device:
	$(PYTHON) benchmarks/device.py

bench: .venv/test.installed
	$(BIN)/python benchmarks/speed.py $(ONLY)

bench-more: .venv/test.installed
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/matrices.py
	$(BIN)/python benchmarks/sparse.py
	$(BIN)/python benchmarks/editing.py
	$(BIN)/python benchmarks/unroll.py
	$(BIN)/python benchmarks/online_memory.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/rules.py
	$(BIN)/python benchmarks/time_to_loss.py
	$(BIN)/python benchmarks/quality.py

accelerators: .venv-accelerators/installed
	$(COMPILERS) benchmarks/accelerators.py $(ONLY)

.venv-accelerators/installed: benchmarks/accelerator_requirements.txt
	$(PYTHON) -m venv .venv-accelerators
	.venv-accelerators/bin/pip install -q -r $< -e .
	.venv-accelerators/bin/pip install -q "libtpu==0.0.42.*" || \
		echo "libtpu could not be installed, so there will be no counts for a TPU."
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
