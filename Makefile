PYTHON ?= python3
CORES ?= all
BIN := .venv/bin

.PHONY: run env trackers test lint cluster cluster-stop

run: env
	@$(BIN)/snakemake --cores $(CORES) all
	@$(BIN)/python scripts/report.py --summary results/demo

env:
	@envs/install.sh "$(PYTHON)" .venv main

trackers:
	@envs/install.sh "$(PYTHON)" .venv main trackers

test:
	@envs/install.sh "$(PYTHON)" .venv main dev trackers
	@envs/install-slurm.sh || true
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(PYTEST_FLAGS)

lint:
	@envs/install.sh "$(PYTHON)" .venv main dev trackers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint --configfile config/tiny-deepseek.yaml

cluster: env
	@envs/install-slurm.sh
	@$(BIN)/python scripts/local_cluster.py start .cluster

cluster-stop:
	@$(BIN)/python scripts/local_cluster.py stop .cluster
