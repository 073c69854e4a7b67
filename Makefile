# `make demo` and `make test` do all their own set-up, in .venv and build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
JOBS ?= $(shell echo $$(( $$(nproc) < 8 ? $$(nproc) : 8 )))
CXX_FILES = $(shell find include src tests examples -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
INSTALL = $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD)
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint format test-sanitized test-package test-vllm build clean

demo: .venv/ready
	@echo "Building fusenorm. The first time takes a few minutes."
	$(INSTALL)
	$(BIN)/python examples/demo.py

test: build
	$(BIN)/ctest --test-dir $(BUILD) --parallel 2 --output-on-failure
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS)

# With the tests and the emulator. Warnings and register spills are errors.
build: .venv/ready
	@scripts/require-package libgtest-dev gtest/gtest.h
	@echo "Building fusenorm and its tests. The first time takes a few minutes."
	$(INSTALL) -Ccmake.define.FUSENORM_TESTS=ON -Ccmake.define.FUSENORM_WERROR=ON \
	  -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

lint: build
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py $(BUILD) $(JOBS)

format: .venv/ready
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The C++ tests under ASan and UBSan: every instruction set, and the CUDA kernels on the emulator.
test-sanitized: .venv/ready
	@scripts/require-package libgtest-dev gtest/gtest.h
	$(BIN)/cmake -S . -B build/sanitized -G Ninja --log-level=warning -DFUSENORM_CUDA=OFF \
	  -DFUSENORM_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build build/sanitized --parallel $(JOBS)
	OMP_WAIT_POLICY=passive $(BIN)/ctest --test-dir build/sanitized --parallel 2 --output-on-failure

# Installs the C++ library, then builds and runs the example against it.
test-package: .venv/ready
	$(BIN)/cmake -S . -B build/library -G Ninja --log-level=warning
	$(BIN)/cmake --build build/library --parallel $(JOBS)
	$(BIN)/cmake --install build/library --prefix build/installed
	$(BIN)/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/installed
	$(BIN)/cmake --build build/example
	build/example/normalise

# vLLM pins its own PyTorch, so it gets an environment of its own.
test-vllm: .venv-vllm/ready
	.venv-vllm/bin/pip install --quiet --force-reinstall --no-deps .
	.venv-vllm/bin/pytest -q tests/vllm

.venv/ready: pyproject.toml
	@scripts/require-package g++ omp.h
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	@echo "Installing PyTorch and the tools into .venv: several GB."
	$(BIN)/pip install --quiet --group dev
	touch $@

.venv-vllm/ready:
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet vllm pytest
	touch $@

clean:
	rm -rf build .venv .venv-vllm
