# `make demo` and `make test` do all their own set-up, in .venv and build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
JOBS ?= $(shell echo $$(( $$(nproc) < 8 ? $$(nproc) : 8 )))
CXX_FILES = $(shell find include src tests examples -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
IN_BUILD = --quiet --no-build-isolation --no-deps -Cbuild-dir=$(BUILD)
INSTALL = $(BIN)/pip install $(IN_BUILD) --editable .
PYTEST = OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(1)/pytest -q -n $(JOBS) --dist worksteal
ACCEPTANCE ?= ../shared/acceptance/run.py
SECONDS ?= 60
MODELS ?= 2000
MIXES ?= 200
SEED ?= 0
ARCHITECTURES ?= 80-real;89-real;90-real;100;120-real
SANITIZE = -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
export PATH := $(BIN):$(PATH)
# uv leaves each module's bytecode to its first import, which must keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest .venv-newest lint format test-generated test-combined test-acceptance test-gpu test-sanitized test-package test-arm test-vllm test-sglang fuzz wheel build clean

demo: .venv/ready
	@echo "Building fusenorm. The first time takes a few minutes."
	$(INSTALL)
	$(BIN)/python examples/demo.py $(MODEL)

test: build
	$(BIN)/ctest --test-dir $(BUILD) --parallel 2 --output-on-failure
	$(call PYTEST,$(BIN))

# The Python tests again: the same binding, as a wheel, with today's releases of everything else.
# Those cannot tell our instruction sets apart, so one of them will do.
test-newest: .venv-newest build
	rm -rf build/wheel
	$(BIN)/pip wheel $(IN_BUILD) --wheel-dir build/wheel .
	.venv-newest/bin/pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	PATH=$(CURDIR)/.venv-newest/bin:$$PATH $(call PYTEST,.venv-newest/bin) -k 'not baseline and not avx512'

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

# Many more generated models than `make test` has, stock against patched.
test-generated: build
	FUSENORM_TEST_MODELS=$(MODELS) FUSENORM_TEST_SEED=$(SEED) \
	  $(BIN)/pytest -q tests/python/patch/test_patch_generated.py -k 'mix_habits or captured'

# Many more trainers with a random mix of the features than `make test` has.
test-combined: build
	FUSENORM_TEST_MIXES=$(MIXES) FUSENORM_TEST_SEED=$(SEED) \
	  $(call PYTEST,$(BIN)) tests/python/patch/test_patch_combined.py

# Other projects' suites, where they are present.
test-acceptance: build
	$(if $(wildcard $(ACCEPTANCE)),$(BIN)/python $(ACCEPTANCE),@echo "No $(ACCEPTANCE): skipped.")

test-gpu: test test-acceptance
	scripts/sanitize-gpu $(BUILD)/tests/cpp/fusenorm_tests

# The C++ tests under ASan and UBSan: every instruction set, and the CUDA kernels on the emulator.
test-sanitized: .venv/ready
	@scripts/require-package libgtest-dev gtest/gtest.h
	$(BIN)/cmake -S . -B build/sanitized -G Ninja --log-level=warning -DFUSENORM_CUDA=OFF \
	  -DFUSENORM_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='$(SANITIZE)'
	$(BIN)/cmake --build build/sanitized --parallel $(JOBS)
	FUSENORM_TEST_PERCENT=25 OMP_WAIT_POLICY=passive \
	  $(BIN)/ctest --test-dir build/sanitized --parallel 2 --output-on-failure

fuzz: .venv/ready
	@scripts/require-package libgtest-dev gtest/gtest.h
	@CXX=clang++-19 scripts/require-package 'clang-19 libomp-19-dev' omp.h
	@CXX=clang++-19 scripts/require-package libclang-rt-19-dev fuzzer/FuzzedDataProvider.h
	$(BIN)/cmake -S . -B build/fuzz -G Ninja --log-level=warning -DFUSENORM_CUDA=OFF \
	  -DFUSENORM_TESTS=ON -DFUSENORM_FUZZ=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=clang++-19 \
	  -DCMAKE_CXX_FLAGS='$(SANITIZE) -fsanitize=fuzzer-no-link'
	$(BIN)/cmake --build build/fuzz --parallel $(JOBS) --target fusenorm_fuzz
	mkdir -p build/fuzz/corpus
	build/fuzz/tests/cpp/fusenorm_fuzz -max_total_time=$(SECONDS) -max_len=256 -len_control=0 \
	  -artifact_prefix=build/fuzz/ build/fuzz/corpus

# The OpenMP runtime stays out of the wheel, so that we share PyTorch's and its threads.
wheel: .venv/ready build/toolchain/ready
	rm -rf build/unrepaired
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir build/unrepaired . \
	  -Cbuild-dir=build/release -Ccmake.args=--toolchain=$(CURDIR)/cmake/manylinux.cmake \
	  -Ccmake.define.FUSENORM_CUDA=ON '-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=$(ARCHITECTURES)'
	$(BIN)/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libgomp.so.1 \
	  --wheel-dir dist build/unrepaired/*.whl

# The compiler's `specs` would write its own folder into the wheel's library path.
build/toolchain/ready:
	@command -v micromamba >/dev/null || { echo "The wheel's compilers come from conda-forge:" \
	  "install micromamba, and put it on PATH." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/build/toolchain --override-channels \
	  --channel conda-forge gxx_linux-64=13 sysroot_linux-64=2.28 cuda-version=12.9 cuda-nvcc
	rm build/toolchain/lib/gcc/*/*/specs
	touch $@

# Installs the libraries, then builds and runs the examples against them.
test-package: build
	$(BIN)/cmake --install $(BUILD) --component library --prefix $(CURDIR)/build/installed
	$(BIN)/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/installed \
	  -DCMAKE_CXX_FLAGS='-Wall -Wextra -Wpedantic -Werror' -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
	$(BIN)/cmake --build build/example
	build/example/normalise && build/example/fp8 && build/example/rope
	$(BIN)/cmake -S examples/c -B build/example-c -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/installed
	$(BIN)/cmake --build build/example-c
	build/example-c/normalise
	@command -v pkg-config >/dev/null || scripts/require-package pkgconf libpkgconf/libpkgconf.h
	libraries=$$(dirname $$(find $(CURDIR)/build/installed -name libfusenorm_c.so)) && \
	  $(CC) -std=c99 -Wall -Wextra -Wpedantic -Werror examples/c/normalise.c -o build/example/from-c \
	    $$(pkg-config --cflags --libs $$libraries/pkgconfig/fusenorm.pc) -lm && \
	  LD_LIBRARY_PATH=$$libraries build/example/from-c && \
	  ! nm -D --defined-only $$libraries/libfusenorm_c.so | grep -v ' fusenorm_'

# The CPU kernels, cross-built, must give the stored digests under qemu.
test-arm: build
	@CXX=aarch64-linux-gnu-g++ scripts/require-package 'g++-aarch64-linux-gnu qemu-user' omp.h
	$(BIN)/cmake -S tests/arm -B build/arm -G Ninja --log-level=warning -DFUSENORM_CUDA=OFF \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/arm --parallel $(JOBS) --target replay
	$(call PYTEST,$(BIN)) tests/arm

# Each engine pins its own PyTorch, so it gets an environment of its own.
test-vllm test-sglang: test-%: .venv-%/ready build
	rm -rf build/wheel
	$(BIN)/pip wheel $(IN_BUILD) --wheel-dir build/wheel .
	.venv-$*/bin/pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	.venv-$*/bin/pytest -q tests/$*

.venv/ready: pyproject.toml Makefile
	@scripts/require-package g++ omp.h
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	@echo "Installing PyTorch and the tools into .venv: several GB."
	$(BIN)/uv pip install --quiet --python .venv --group dev
	touch $@

.venv-newest: .venv/ready
	$(PYTHON) -m venv $@
	$(BIN)/uv pip install --quiet --python $@ --upgrade --group newest

.venv-vllm/ready .venv-sglang/ready: .venv-%/ready:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet $* pytest
	touch $@

clean:
	rm -rf build .venv .venv-newest .venv-vllm .venv-sglang
