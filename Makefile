# Every target but `gpu` makes its own virtual environment. To test another torch, name another one:
#   make test VENV=.venv-2.13 PINS="torch==2.13.0"
PYTHON ?= python3
VENV ?= .venv
PINS ?= -r requirements.txt
OUT ?= results
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-frameworks lint bench gpu rehearsal wheel

demo: $(VENV)/.base
	$(BIN)/shardsync demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m "not slow and not frameworks"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slow $(ARGS)

test-frameworks: $(VENV)/.frameworks
	$(BIN)/python -m pytest -q -m frameworks tests/frameworks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# Installs nothing: it takes the torch of $(PYTHON), or failing that of the virtual environment.
HAS_TORCH := -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
gpu:
	@for python in $(PYTHON) $(BIN)/python; do \
	  if $$python $(HAS_TORCH) 2>/dev/null; then \
	    PYTHONPATH="$(CURDIR)/src:$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH}" \
	    exec $$python -m gpu_check --out "$(OUT)" $(ARGS); \
	  fi; \
	done; \
	echo "make gpu: $(PYTHON) has no torch. Pass PYTHON=..., or run make rehearsal to install one."; \
	exit 1

rehearsal: $(VENV)/.dev
	$(MAKE) gpu PYTHON=$(BIN)/python ARGS="--device cpu"

wheel: $(VENV)/.base
	$(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

$(VENV)/.base: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[cpu]" $(PINS)
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[cpu,dev,integrations,bench]" $(PINS)
	touch $@

$(VENV)/.frameworks: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable ".[cpu,integrations,frameworks]" $(PINS)
	$(BIN)/python -m pip install --quiet --no-deps torchtitan==0.4.0
	touch $@
