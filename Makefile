PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-quick lint

train: .venv/installed
	$(BIN)/python scripts/train.py model=free_small $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

test-quick: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info[:2] <= (3, 13) else "freetf needs Python 3.11 to 3.13: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch .venv/installed $@
