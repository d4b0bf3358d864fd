# Every target sets up what it needs inside this folder; only `python3` (any version) must be there already.

UV := $(CURDIR)/.tools/bin/uv
BIN := .venv/bin
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4

# PyMC 6 needs Python 3.12 or newer. uv looks on PATH and downloads one if there is none,
# but pyenv keeps the versions that are not selected off PATH.
EMPTY :=
PYENV_BINS := $(subst $(EMPTY) ,,$(addprefix :,$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/*/bin)))
NEW_ENV := PATH="$$PATH$(PYENV_BINS)" "$(UV)" venv --quiet --clear
INSTALL := "$(UV)" pip install --quiet --compile-bytecode

# Test workers and sampler processes already fill the cores.
TEST_ENV := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MPLBACKEND=Agg

# Between them these use every dependency, and they need none of the peers.
OLDEST_NAMES := pairs gaussian collapse fit compare storage pickling dask
OLDEST_TESTS ?= $(foreach name,$(OLDEST_NAMES),$(shell find tests -name test_$(name).py))

.PHONY: demo test lint site bench calibrate test-oldest test-install clean

demo: .venv/.runtime  ## Run the coin example, print the comparison and save its figures
	$(BIN)/python examples/coin.py

test: .venv/.dev  ## Run the tests
	$(TEST_ENV) $(BIN)/pytest $(PYTEST_ARGS)

lint: .venv/.dev  ## Check style and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

site: .venv/.runtime  ## Build the manual and the API reference into site/
	$(INSTALL) --python .venv --group site
	$(BIN)/sphinx-build --quiet --fail-on-warning docs site

bench: .venv/.dev  ## Time the public calls beside PyMC's samplers
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

calibrate: .venv/.dev  ## Run simulation-based calibration on every route and family
	$(BIN)/python benchmarks/calibration.py

test-oldest: .venv-oldest/.dev  ## Run some tests on the oldest release of every dependency
	$(TEST_ENV) .venv-oldest/bin/pytest $(PYTEST_ARGS) $(OLDEST_TESTS)

test-install: .venv/.runtime  ## Install the wheel and the git URL elsewhere, with pip and with uv, and run them
	bash .ci/check-install "$(UV)" "$(CURDIR)/$(BIN)/python"

clean:  ## Remove the environments, the figures and the site
	rm -rf .tools .venv .venv-oldest figures site

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv

.venv/pyvenv.cfg: | .tools/bin/uv
	@$(NEW_ENV) --python ">=3.12,<3.15" $(@D)

# An editable install leaves the package's own source uncompiled, which costs more than many models take to sample.
.venv/.runtime: pyproject.toml .venv/pyvenv.cfg | .tools/bin/uv
	$(INSTALL) --python .venv --editable .
	$(BIN)/python -m compileall -q pymc_conjugate
	@touch $@

.venv/.dev: .venv/.runtime | .tools/bin/uv
	$(INSTALL) --python .venv --editable . --group dev
	@touch $@

# The dry run shows that the package can be installed beside pymc-extras, which holds PyMC back.
.venv-oldest/.dev: pyproject.toml .ci/floors.py | .tools/bin/uv
	@$(NEW_ENV) --python 3.12 $(@D)
	$(@D)/bin/python .ci/floors.py > $(@D)/floors.txt
	$(INSTALL) --python $(@D) --editable ".[dask]" --group test --constraints $(@D)/floors.txt
	$(INSTALL) --python $(@D) --dry-run --editable . pymc-extras
	@touch $@
