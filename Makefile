PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

.PHONY: install demo quick test test-long test-gpu test-versions lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --quiet --constraint constraints.txt --editable ".[dev,tensorboard,wandb,mlflow]"
	touch $@

demo: install
	$(BIN)/safetune train quickstart --fresh

# The tests that launch no ranks, no plan and no command.
quick: install
	$(PYTEST) --dist loadfile --no-loadscope-reorder --quick -rfE

test: install
	$(PYTEST) --dist loadfile --no-loadscope-reorder --durations 10

# What CI has no time for: other launchers, kills at random moments, the notebook and all of `safetune verify`.
test-long: install
	$(PYTEST) --dist loadfile -m "long and not gpu"

# On real cards where there are any, and else on simulated ones. `make test` runs only the quick ones.
test-gpu: install
	$(BIN)/pytest -m gpu --durations 10

# The core tests at both ends of the supported ranges. Each end downloads a CUDA torch of several gigabytes.
CORE_NAMES := verify parity loading results attention machine hub recipe data_files
CORE := $(foreach name,$(CORE_NAMES),$(wildcard tests/*/test_$(name).py))
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13

test-versions:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint tests/oldest.txt --editable ".[dev]"
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses 2 --dist loadfile $(CORE)
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]"
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest --numprocesses 2 --dist loadfile $(CORE)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
