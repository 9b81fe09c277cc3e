PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST_TESTS := tests/transforms tests/formats/test_samples.py tests/tables/test_messages.py

.PHONY: demo test test-long test-lowest test-buckets lint docs notebook bench accuracy

demo: $(VENV)/.has-base
	$(BIN)/rlgroup audit notebooks/data/trl-fooled --out demo-audit

# There is a test process on every core already, so more threads would only wait for each other.
# Many tests start the command, which takes twice as long unless its bytecode is cached.
PYTEST := POLARS_MAX_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test: $(VENV)/.has-dev
	$(PYTEST) -m 'not long'

test-long: $(VENV)/.has-dev $(VENV)/.has-notebook
	$(PYTEST) -m long

# The oldest engines that pyproject.toml allows, in an environment of their own.
test-lowest: $(VENV)-lowest/.ready
	$(VENV)-lowest/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal $(LOWEST_TESTS)

$(VENV)-lowest/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)-lowest
	grep -Ev '^(polars|duckdb)' constraints.txt > $(VENV)-lowest/constraints.txt
	$(VENV)-lowest/bin/pip install -q --disable-pip-version-check -c $(VENV)-lowest/constraints.txt \
		-e . 'polars==1.42.*' 'duckdb==1.4.*' hypothesis pandas pytest pytest-xdist
	@touch $@

# s3fs needs an older python-dateutil than the one pinned, so it has an environment of its own.
test-buckets: $(VENV)-buckets/.ready
	$(VENV)-buckets/bin/pytest -q tests/io/test_buckets.py

$(VENV)-buckets/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)-buckets
	grep -v '^python-dateutil' constraints.txt > $(VENV)-buckets/constraints.txt
	$(VENV)-buckets/bin/pip install -q --disable-pip-version-check -c $(VENV)-buckets/constraints.txt \
		-e '.[s3]' flask flask-cors hypothesis 'moto[s3]' pandas pytest
	@touch $@

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/python -m tools.generate

notebook: $(VENV)/.has-notebook
	$(BIN)/jupyter lab --ip 127.0.0.1 notebooks

bench: $(VENV)/.has-dev
	$(BIN)/python benchmarks/run.py

accuracy: $(VENV)/.has-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/accuracy.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# .has-base installs the package alone, and .has-NAME the extra of that name too.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e '.$(if $(filter base,$*),,[$*])'
	@touch $@
