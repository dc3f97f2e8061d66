PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --dist loadgroup --maxprocesses 4

.PHONY: install demo results test test-slow test-all lint gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install -e '.[test]'
	touch $@

demo: .venv/installed
	$(BIN)/python sweep.py experiments/demo.toml

# Sections 1 to 6 of docs/results.md are analyzed on training loss, as in the papers.
results: .venv/installed
	for design in results/*.toml; do \
	    loss=$$(grep -qE '^# Sections? [1-6]\b' $$design && echo loss || echo val_loss); \
	    $(BIN)/python analyze.py $${design%.toml} --loss $$loss || exit; \
	done

test: .venv/installed-test
	$(PYTEST) -m 'not slow and not triton'

test-slow: .venv/installed-test
	$(PYTEST) -m 'slow or triton'

test-all: test test-slow

# Pass NANOCHAT=PATH, a checkout of karpathy/nanochat, to include the comparison with it.
gpu-check: .venv/installed-test
	$(BIN)/python -m benchmarks.gpu_check $(if $(NANOCHAT),--nanochat '$(NANOCHAT)')

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .
