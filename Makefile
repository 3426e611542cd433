PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[horovod]'
	$(BIN)/python -m compileall -q hpcdl  # pip does this for all but an editable package
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/hpcdl train --solver lenet_solver.yaml --ranks 2

# Cluster tests mostly wait for their schedulers, so there are more workers than cores.
test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 4 --dist loadgroup $(TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
