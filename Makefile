PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),$(BIN)/uv)
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
SYNCED := .venv/.synced

.PHONY: serve test test-all test-clients test-other-vllm gpu-check gpu-check-pack lint lock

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

# A second release of vLLM, in an environment of its own. Tests of the parts that are off there skip.
OTHER_VLLM ?= 0.34.0
OTHER := .venv-vllm-$(OTHER_VLLM)
test-other-vllm: | $(UV)
	test -d $(OTHER) || $(PYTHON) -m venv $(OTHER)
	$(UV) pip install --python $(OTHER)/bin/python --compile-bytecode --editable '.[dev]' \
		vllm==$(OTHER_VLLM) numba
	CODA_CHECK_UNVOUCHED=1 $(OTHER)/bin/pytest -m live tests/engine/compat/test_other_release.py \
		tests/engine/test_live_output.py tests/engine/tiers/test_stored_kv.py $(ARGS)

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
