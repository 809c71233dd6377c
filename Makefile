PYTHON ?= python3
VENV ?= .venv
FLOORS := $(VENV)/floors
NEWEST := $(VENV)/newest
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
QUICK := smoke or not (slow or integration)

# Container images often set it, and each of the hundreds of processes that the tests start would then compile again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-slow test-floors test-newest bench bench-training simulate chaos lint install

demo: $(VENV)/.installed
	$(BIN)/swarmpulse demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -m "$(QUICK)"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m "not ($(QUICK))"

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest

test-floors: $(FLOORS)/.installed $(VENV)/.installed-dev
	PUBLISHING_PYTHON=$(abspath $(BIN))/python $(FLOORS)/bin/pytest tests/integration/training/test_families.py
	$(FLOORS)/bin/pytest -m "floors and not slow" tests/integration/frameworks tests/unit/peers/frameworks \
		tests/integration/dashboard/test_routes.py tests/integration/dashboard/test_sinks.py

# With what a volunteer would get today, so without constraints.txt. The first release and hivemind's own command
# do not start under PyTorch 2.16.
test-newest: | $(BIN)/python
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(NEWEST)/bin/pytest -m "not slow" --ignore tests/formats/test_older_releases.py -k "not plain_bootstrap_node"

bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/run.py

bench-training: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/sparse_costs.py
	$(BIN)/python benchmarks/home_training.py

simulate: $(VENV)/.installed-dev
	$(BIN)/python tests/simulation/campaign.py

chaos: $(VENV)/.installed-dev
	$(BIN)/python tests/chaos/campaign.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing swarmpulse and PyTorch into $(VENV). This takes a few minutes, once."
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed

# The oldest release of each dependency that pyproject.toml allows.
$(FLOORS)/.installed: pyproject.toml .ci/floors.py | $(BIN)/python
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) .ci/floors.py > $(FLOORS)/requirements.txt
	$(FLOORS)/bin/python -m pip install --quiet --no-compile --requirement $(FLOORS)/requirements.txt --editable .
	@touch $@
