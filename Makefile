PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := build/installed-$(notdir $(VENV))

# Tests and benchmarks start many processes, and without it each would recompile orcast.
unexport PYTHONDONTWRITEBYTECODE

# Start Kafka and Redis, and stop them afterwards unless they were already up. Status 3 means that Java, Maven or
# Redis is missing: the script says what to install, and pytest lists the tests that it then skips.
WITH_SERVICES = test -e .services/env || trap 'scripts/services stop' EXIT; \
	scripts/services start || test $$? = 3 || exit; \
	if test -e .services/env; then export $$(cat .services/env); fi; \
	export PATH="$(BIN):$$PATH";

# With UV_TORCH_BACKEND=cpu in the environment, uv takes PyTorch's CPU build, which is a tenth of the size of PyPI's.
INSTALL = $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python \
	--constraints constraints.txt --editable

.PHONY: install install-dev demo test test-quick test-keycloak lint format docs services services-stop bench bench-quick chaos constraints

install: $(INSTALLED)

install-dev: $(INSTALLED)-dev

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "orcast needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

$(INSTALLED): pyproject.toml constraints.txt $(BIN)/uv
	@echo "Installing orcast into $(VENV)."
	@$(INSTALL) .
	@mkdir -p build && touch $@

$(INSTALLED)-dev: pyproject.toml constraints.txt $(BIN)/uv
	@echo "Installing orcast and its test tools into $(VENV)."
	@$(INSTALL) '.[dev]'
	@mkdir -p build && touch $@

demo: install
	$(BIN)/orcast demo

test: install-dev
	@$(WITH_SERVICES) $(BIN)/pytest --numprocesses 2 --dist worksteal $(TESTS)

QUICK_TESTS = analytics archive charts common config connectors engine presentation schemas

test-quick: install-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix tests/,$(QUICK_TESTS)) \
		-m 'not (services or browser or reference or llama or downloads)'

# Fetches Keycloak from Maven Central.
test-keycloak: install-dev
	$(BIN)/pytest tests/board/keycloak_sign_in.py

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund

lint: install-dev node_modules/.package-lock.json
	$(BIN)/ruff check . scripts/*
	$(BIN)/ruff format --check . scripts/*
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/tsc --checkJs

format: install-dev
	$(BIN)/ruff check --fix . scripts/*
	$(BIN)/ruff format . scripts/*
	$(BIN)/python scripts/generate-reference

docs: install-dev
	$(BIN)/python scripts/generate-reference --check
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --site-dir build/site

services:
	scripts/services start

services-stop:
	scripts/services stop

# PyTorch's own GPU libraries differ by platform, so they are left to it.
constraints: install-dev
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed 's/+cpu$$//' > constraints.txt

chaos: install-dev
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.serve_chaos

# Results are written to build/bench.json. docs/benchmarks/speed.md explains them.
bench: install-dev
	rm -f build/bench.json
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.features
	@$(WITH_SERVICES) for name in worker serve interfaces board compare; do python -m benchmarks.$$name || exit; done

bench-quick: install-dev
	rm -f build/bench.json
	$(BIN)/python -m benchmarks.commands quick_model plans python_api
	@$(WITH_SERVICES) python -m benchmarks.worker quick
