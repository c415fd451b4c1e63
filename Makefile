PYTHON ?= python3
BIN := .venv/bin
LOWEST := build/lowest

.PHONY: install demo test test-lowest lint reference

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/datamodules demo

test: install
	$(BIN)/pytest --numprocesses 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

reference: install
	$(BIN)/python docs/reference.py build/reference

# Every dependency at its lower bound. uv installs them, because it quickly finds test tools that are old enough.
$(LOWEST)/.installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/python .ci/lowest.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --quiet --compile-bytecode --python $(LOWEST) \
		--constraint $(LOWEST)/pins.txt --editable ".[dev]"
	touch $@

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest --numprocesses 2
