PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(shell find src -name '*.py') pyproject.toml setup.py

.PHONY: demo test test-gpu test-versions lint docs bench bench-all bench-gpu fuzz check-release

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: .venv/installed
	$(BIN)/pytest -n 2 --expect compiled

# It runs the source in the active environment, whose torch and JAX must support CUDA.
test-gpu:
	PYTHONPATH=$(CURDIR)/src:$(PYTHONPATH) $(PYTHON) -m pytest -n auto --maxprocesses 14 --gpu $(ARGS)

test-versions:
	checks/versions.sh oldest newest threaded
	checks/jax_versions.sh

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do $(BIN)/mypy --platform $$platform || exit; done
	PYTHONPATH=src $(BIN)/lint-imports

docs: .venv/tools
	$(BIN)/mkdocs build --strict --quiet

fuzz: .venv/tools
	PYTHONPATH=src $(BIN)/python checks/fuzz_load.py -max_total_time=120 -timeout=5 -rss_limit_mb=1024

# `make check-release PYTHONS="python3.11 python3.12 python3.13"`
check-release: .venv/tools
	checks/release.sh $(PYTHONS)

bench: .venv/installed .venv/baselines
	$(BIN)/python bench/run.py

# `make bench-all ONLY=stack` runs the jobs and cells that match a pattern.
ONLY ?= .
bench-all: .venv/installed .venv/baselines
	$(BIN)/python bench/run.py "$(ONLY)"

# As `test-gpu`, it uses the active environment. Install leafwise there first.
bench-gpu:
	$(PYTHON) bench/gpu.py $(ARGS)

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

.venv/baselines: .venv/tools bench/requirements.txt
	$(BIN)/pip install -q --no-deps -r bench/requirements.txt
	touch $@

.venv/installed: .venv/tools $(SOURCES)
	rm -rf build
	$(BIN)/pip install -q --no-deps --force-reinstall .
	touch $@

.venv-demo/installed: requirements-dev.txt $(SOURCES)
	@echo "Compiling leafwise with mypyc. This takes about two minutes, the first time only."
	@$(PYTHON) -m venv .venv-demo
	@rm -rf build
	@.venv-demo/bin/pip install -q -c requirements-dev.txt . gymnasium optree
	@touch $@
