PYTHON ?= python3
BIN := .venv/bin

.PHONY: install install-dev demo test lint

install: .venv/.installed

install-dev: .venv/.installed-dev

# compileall, because pip does not compile an editable package.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[horovod]'
	$(BIN)/python -m compileall -q hpcdl
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/hpcdl train --solver lenet_solver.yaml --ranks 2

# The tests that run against a clock mostly wait, so they go together, and apart from the rest.
test: .venv/.installed-dev
ifdef TESTS
	$(BIN)/pytest $(TESTS)
else
	$(BIN)/pytest -m clocked --numprocesses 5 --dist load --maxschedchunk 1
	$(BIN)/pytest -m 'not clocked' --numprocesses 3 --dist worksteal
endif

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_names.py
