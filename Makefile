PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),$(BIN)/uv)
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
SYNCED := .venv/.synced

.PHONY: serve test test-all test-clients gpu-check gpu-check-pack lint lock

serve: $(SYNCED)
	exec $(BIN)/coda serve $(ARGS)

test: $(SYNCED)
	$(PYTEST) $(ARGS)

test-all: $(SYNCED)
	$(PYTEST) -m 'not clients' $(ARGS)

test-clients: $(SYNCED)
	$(BIN)/pytest -m clients $(ARGS)

gpu-check: $(SYNCED)
	$(BIN)/python -m gpu_check $(ARGS)

gpu-check-pack: $(SYNCED) | $(UV)
	PATH="$$PATH:$(abspath $(BIN))" $(BIN)/python -m gpu_check.pack build/gpu-pack $(ARGS)

lint: $(SYNCED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --no-header \
		--no-annotate pyproject.toml --output-file requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

# vLLM starts twice as fast with its bytecode compiled.
$(SYNCED): requirements.lock pyproject.toml | $(BIN)/python $(UV)
	$(UV) pip install --python $(BIN)/python --compile-bytecode --requirements requirements.lock
	$(UV) pip install --python $(BIN)/python --no-deps --editable .
	touch $@
