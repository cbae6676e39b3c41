PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard tf_crossdev/_native/*/*.cc tf_crossdev/_native/*/*.h)
GRAPHS ?= 5000
SCRIPTS ?= 500

# Python then compiles the modules that are used, once. pip would spend minutes on all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-random test-huge test-launchers test-integrations test-matrix test-install
.PHONY: lint docs bench soak wheel clean

demo: $(VENV)/installed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/tf-crossdev run -n 2 examples/keras_digits.py

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal

test-all: $(VENV)/installed
	TF_ENABLE_ONEDNN_OPTS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not (huge or launchers or integrations or keras_hub)"

# In slices, since test workers never collect their garbage.
test-random: $(VENV)/installed
	set -e; for first in $$(seq 0 1000 $$(($(GRAPHS) - 1))); do \
		SEEDS=$$first:$$((first + 1000)) $(BIN)/pytest -n 2 -q tests/compiler/test_drawn_graphs.py; \
	done
	set -e; for first in $$(seq 0 100 $$(($(SCRIPTS) - 1))); do \
		SEEDS=$$first:$$((first + 100)) $(BIN)/pytest -n 2 -q tests/keras/test_random_scripts.py; \
	done

test-huge: $(VENV)/installed
	$(BIN)/pytest -m huge

# Debian's MPICH would clash with its Open MPI, so ours comes from PyPI.
test-launchers: $(VENV)/installed
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		slurmctld slurmd slurm-client munge openmpi-bin iproute2 dataset-fashion-mnist
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pytest -m launchers

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Wshadow -Wpedantic -Werror \
		-isystem build/include $(filter %.cc,$(NATIVE)) $(wildcard tests/_native/*.cc)

test-integrations: $(VENV)/installed
	$(BIN)/pip install -q "ray[train]" pyspark keras-tuner tensorboard
	$(BIN)/pytest -m integrations

docs: $(VENV)/installed
	$(BIN)/python docs/make_api.py
	$(BIN)/pip install -q "mkdocs<2"
	$(BIN)/mkdocs build --strict

wheel: | $(BIN)/pip
	$(BIN)/pip install -q build auditwheel patchelf
	rm -rf dist
	CXX=zig $(BIN)/python -m build
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --only-plat --plat manylinux_2_27_$$(uname -m) -w dist dist/*.whl
	rm dist/*-linux_*.whl

test-matrix: wheel
	tests/matrix.sh $(ROWS)

test-install: wheel
	tests/install.sh
	tests/conda.sh

bench: $(VENV)/installed
	$(BIN)/pip install -q torch==2.13.0 jax matplotlib
	$(BIN)/python -m benchmarks

soak: $(VENV)/installed
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.elastic soak
	$(BIN)/python -m benchmarks.resuming
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.starting

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml setup.py fetch_gloo.py $(NATIVE) | $(BIN)/pip
	rm -f tf_crossdev/_native/*.so
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info tf_crossdev/_native/*.so
