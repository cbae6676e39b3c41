PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard tf_crossdev/_native/*/*.cc tf_crossdev/_native/*/*.h)
SCRIPTS ?= 2000
OLDEST_TENSORFLOW := 2.16.2
MATRIX_TESTS := tests/test_contracts.py tests/comm/test_shm.py tests/keras/test_input.py \
	-m "not huge" -k "contracts or conforms or takes_arrays"

# Python then compiles the modules that are used, once. pip would spend minutes on all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-random lint test-huge test-launchers test-matrix bench soak wheel clean

demo: $(VENV)/installed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/tf-crossdev run -n 2 examples/keras_digits.py

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal

test-all: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal -m "not huge and not launchers"

# In slices, since test workers never collect their garbage.
test-random: $(VENV)/installed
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
		-isystem build/include $(filter %.cc,$(NATIVE)) tests/native/stress.cc

wheel: $(VENV)/installed
	rm -rf build dist
	$(BIN)/python -m build

# The tests are copied out, so that they import the installed wheel and not the checkout.
test-matrix: wheel
	set -e; for tensorflow in "tensorflow==$(OLDEST_TENSORFLOW)" tensorflow; do \
		folder=$$(mktemp -d); \
		$(PYTHON) -m venv $$folder/venv; \
		$$folder/venv/bin/pip install -q "$$tensorflow" dist/*.whl pytest hypothesis cloudpickle; \
		cp -r tests pyproject.toml $$folder; \
		(cd $$folder && venv/bin/pytest $(MATRIX_TESTS)); \
		rm -rf $$folder; \
	done

bench: $(VENV)/installed
	$(BIN)/pip install -q torch==2.13.0 matplotlib
	$(BIN)/python -m benchmarks

soak: $(VENV)/installed
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.resuming

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	rm -f tf_crossdev/_native/*.so
	$(BIN)/pip install -q --no-compile -e ".[dev,examples,mpi]"
	@test "$$(uname)" != Linux || ls tf_crossdev/_native/libcrossdev_shm.so tf_crossdev/_native/libcrossdev_gloo.so >/dev/null || \
		{ echo "A native library did not build; BUILD.md says how to see why."; exit 1; }
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info tf_crossdev/_native/*.so
