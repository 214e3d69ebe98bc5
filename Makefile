PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := $(shell find bayesmodels samplers comparisons -name "*.py")

.PHONY: demo test lint docs

demo: $(VENV)/with-test
	$(BIN)/bayesmodels demo

test: $(VENV)/with-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not shared and not slow"

lint: $(VENV)/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: build/executed/source $(VENV)/with-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs site

# The output of the manual's examples and of the tutorials is kept until they, or the package, change.
build/executed/source: $(SOURCE) constraints.txt
	rm -rf $(@D)
	@mkdir -p $(@D) && touch $@

.PRECIOUS: $(VENV)/with-%
$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
