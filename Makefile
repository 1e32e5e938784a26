PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PINS := configs/requirements
LOCK := $(BIN)/uv pip compile --quiet --generate-hashes --no-header --no-annotate --universal --python-version 3.11
BY_FILE := --dist loadfile --no-loadscope-reorder --durations=10

.PHONY: triage install test test-fast test-long test-gpu lint format lock

triage: install
	$(BIN)/dropgate triage $(MODEL)

install: .venv/installed

.venv/installed: pyproject.toml $(PINS)/control.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dropgate needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --require-hashes -r $(PINS)/uv.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --require-hashes -r $(PINS)/control.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --editable .
	touch $@

test: test-fast
	$(BIN)/pytest -m 'slow and not long and not gpu' -n 2 $(BY_FILE)

# One process more than `test` has, since the fleet's faults mostly wait.
test-long: install
	$(BIN)/pytest -m long -n 3 $(BY_FILE)

test-gpu: install
	$(BIN)/pytest -m gpu

test-fast: install
	$(BIN)/pytest -m 'not slow' -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

lock:
	$(LOCK) pyproject.toml --all-extras -o $(PINS)/control.txt
	grep -o '^uv==[^ ]*' $(PINS)/control.txt | $(LOCK) - -o $(PINS)/uv.txt
	$(BIN)/python -m dropgate.engine.install.environment $(PINS)
	$(BIN)/python -m dropgate.conversion.converter $(PINS)
	$(BIN)/python -m dropgate.engine.install.support
	$(BIN)/python -m dropgate.fit.families > configs/model_defaults.json
