PYTHON ?= python3
BIN := .venv/bin
# The demo needs only what a user installs. All else also needs the tools for development.
USABLE := .venv/.usable
INSTALLED := .venv/.installed
# pip would compile every module, though few are ever imported.
PIP := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
# Many tests only wait, so three workers suit two cores.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal
# The tests start hundreds of Pythons, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# The oldest Flower that the strategies support, and the last one whose SuperNodes use gRPC.
OLDEST := .venv/flwr-1.31.0
GRPC := .venv/flwr-1.39.0
# With the pinned one, these are the releases that the warm node knows.
WARM := 1.40.0 1.41.0
# The benchmark's peers.
FLOWER := .venv/flwr-1.42.0
PFL := .venv/pfl-0.6.0

.PHONY: demo test test-broad test-slow test-cluster test-oldest test-grpc test-flowers test-wheel claims bench docs tutorials lint install

demo: $(USABLE)
	$(BIN)/fedext compare

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not broad"

test-broad: $(INSTALLED)
	$(PYTEST) -m "broad and not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow --durations 10 --ignore tests/grids/test_cluster.py

# By itself, since it has not been shown to be safe beside other tests.
test-cluster: $(INSTALLED)
	$(BIN)/pytest tests/grids/test_cluster.py

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest tests/plugin tests/runtime/test_subclasses.py tests/runtime/test_real_time.py \
		tests/strategies/test_oracle.py tests/grids/test_virtual_grid.py tests/grids/test_flower_strategies.py

test-grpc: $(GRPC)/.installed
	$(GRPC)/bin/python -m pytest tests/deploy -m "not slow or transport"

test-flowers: $(WARM:%=test-flower-%)

test-flower-%: .venv/flwr-%/.installed
	.venv/flwr-$*/bin/python -m pytest tests/deploy/warm tests/deploy/test_supernode_command.py -m "not (slow or broad) or transport"

.PRECIOUS: .venv/%/.installed

test-wheel: $(INSTALLED)
	.ci/wheel

# Every file in studies/, going on from what is done. Without FASHION_MNIST_DIR, the data is downloaded.
claims: $(patsubst studies/%.toml,claim-%,$(wildcard studies/*.toml))

claim-%: studies/%.toml $(INSTALLED)
	$(BIN)/fedext compare $< --resume --out runs/claims/$* \
		$(if $(FASHION_MNIST_DIR),$(if $(filter paper-fedprox paper-fedopt,$*),,--data-dir $(FASHION_MNIST_DIR)))

bench: $(FLOWER)/.installed $(PFL)/.installed
	$(BIN)/python -m benchmarks.speed $(FLOWER)/bin/python $(PFL)/bin/python
	$(BIN)/python -m benchmarks.populations
	$(BIN)/python -m benchmarks.server_memory --modes virtual

docs: $(INSTALLED)
	$(BIN)/python -m docs.generate
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

tutorials: $(INSTALLED)
	$(BIN)/python -m docs.follow
	$(BIN)/python -m docs.diagrams

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedext needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(USABLE): pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@ $(USABLE)

# .venv/PACKAGE-VERSION has that package with its own dependencies. PyTorch and the rest are borrowed from .venv.
.venv/%/.installed: $(INSTALLED)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install $(subst -,==,$*) $$(grep '^numpy==' constraints.txt)
	$(BIN)/python -c 'import os, site; print(site.getsitepackages()[0], os.getcwd(), sep="\n")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	touch $@
