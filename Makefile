PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NOTEBOOKS := $(patsubst tutorials/%.py,docs/tutorials/%.md,$(wildcard tutorials/[0-9]*.py))
SOURCE := $(shell find bayesmodels samplers comparisons -name "*.py")

.PHONY: demo test lint tutorials docs

demo: $(VENV)/with-test
	$(BIN)/bayesmodels demo

test: $(VENV)/with-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not shared"

lint: $(VENV)/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

tutorials: $(NOTEBOOKS)

docs: $(NOTEBOOKS) $(VENV)/with-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Running a tutorial renders it, with its output and figures, as a page of the manual.
docs/tutorials/%.md: tutorials/%.py $(SOURCE) | $(VENV)/with-dev
	@mkdir -p build/tutorials
	$(BIN)/jupytext --quiet --to ipynb --output build/tutorials/$*.ipynb $<
	PATH="$(abspath $(BIN)):$$PATH" jupyter nbconvert --log-level WARN --execute --ExecutePreprocessor.timeout 240 \
		--to markdown --output-dir docs/tutorials build/tutorials/$*.ipynb

.PRECIOUS: $(VENV)/with-%
$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
