PYTHON ?= python3
CORES ?= all
BIN := .venv/bin
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadgroup $(PYTEST_FLAGS)

.PHONY: run env trackers test test-slow test-all test-tools lint cluster cluster-stop

run: env
	@$(BIN)/snakemake --cores $(CORES) all
	@$(BIN)/python scripts/report.py --summary results/demo

env:
	@envs/install.sh "$(PYTHON)" .venv main

trackers:
	@envs/install.sh "$(PYTHON)" .venv main trackers

test: test-tools
	$(PYTEST) -m "not slow"

# The tests that strike Slurm jobs, build images, compile and install the wheel.
test-slow: test-tools
	@envs/install-images.sh || true
	$(PYTEST) -m slow

test-all: test test-slow

test-tools:
	@envs/install.sh "$(PYTHON)" .venv main dev trackers
	@envs/install-slurm.sh || true
	@envs/install-browser.sh || true

lint:
	@envs/install.sh "$(PYTHON)" .venv main dev trackers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint --configfile config/tiny-deepseek.yaml

cluster: env
	@envs/install-slurm.sh
	@$(BIN)/python tests/local_cluster.py start .cluster

cluster-stop:
	@$(BIN)/python tests/local_cluster.py stop .cluster
