# Every target first sets up what it needs: Python packages in .venv, native builds in build/.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
export PATH := $(PATH):$(CURDIR)/$(BIN)
# The tests start Python about a hundred times, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test lint-then-test-python lint test-python build-sanitize test-sanitize test-sanitize-kernels test-sanitize-graphs
.PHONY: test-neon first-contact test-gpu bench-gpu wheel test-wheel test-lowest compiler

run: .venv/.installed
	@$(BIN)/surefoot generate "$(MODEL)" "$(PROMPT)" --temperature 0

# Quick enough for every commit: the linters, the pins, and each family against its reference run.
check: lint
	$(BIN)/python -m pytest -q --numprocesses 2 tests/pins tests/models/test_every_path.py \
		-k 'pins or (four_concurrent and FULL and not FULL_)'

# The sanitizers take the time that the install and the tests leave idle.
test:
	$(MAKE) --jobs 3 lint-then-test-python test-sanitize

lint-then-test-python: lint .venv/oldest-triton
	$(MAKE) test-python

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	find csrc tests \( -name '*.h' -o -name '*.cpp' \) -exec $(BIN)/clang-format --dry-run --Werror {} +

# xdist would put the files with the fewest tests last, and those are the slowest.
test-python: .venv/.installed-dev .venv/oldest-triton
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15 -o faulthandler_timeout=450

# These three install nothing: they run from the source tree on $(PYTHON), which must have a GPU build of torch.
FROM_THE_TREE := PYTHONPATH=$(CURDIR)/src:$(CURDIR)/tests:$(CURDIR)/tests/support/bare $(PYTHON)

first-contact:
	$(PYTHON) tests/first_contact.py build/first-contact

test-gpu:
	$(FROM_THE_TREE) -m pytest --gpu -rs --numprocesses auto --maxprocesses 14 --max-worker-restart 1000 \
		--test-seconds 300 -p no:faulthandler --ignore tests/gpu/test_compiles.py $(PYTEST_FLAGS)

bench-gpu:
	$(FROM_THE_TREE) benchmarks/gpu.py $(BENCH_FLAGS)

# Builds kernel_check in build/$(1), with the CMake options $(2). It gives way to the install and the tests.
define build_kernel_check
	$(BIN)/cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DSUREFOOT_KERNEL_CHECK=ON $(2)
	nice -n 19 $(BIN)/cmake --build build/$(1)
endef

build-sanitize: .venv/.build-tools | compiler
	$(call build_kernel_check,sanitize,-DSUREFOOT_SANITIZE=ON -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)")

# Undefined behaviour is a trap, and these have the address sanitizer print where it was.
REPORT_TRAPS := handle_sigill=1:handle_sigtrap=1

test-sanitize: test-sanitize-kernels test-sanitize-graphs

# Calls of every op, with the results of the installed extension, for kernel_check to replay.
build/kernel-calls: .venv/.installed-dev $(shell find src/surefoot/ops tests/native tests/support tests/ops -name '*.py')
	PYTHONPATH=tests nice $(BIN)/python tests/native/record.py $@.partial
	mv $@.partial $@

test-sanitize-kernels: build-sanitize build/kernel-calls
	ASAN_OPTIONS=$(REPORT_TRAPS) nice build/sanitize/kernel_check build/kernel-calls

# Whole graphs, at the limits of the context and the cache.
test-sanitize-graphs: .venv/.installed-dev build-sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:$(REPORT_TRAPS) SUREFOOT_SANITIZED_BUILD=build/sanitize PYTHONPATH=tests \
		nice $(BIN)/python -m pytest -p support.sanitized -p no:faulthandler -p no:cacheprovider --capture=sys \
		tests/spec_decode/test_block_drafters.py -k context_limit

build/pinned-calls: .venv/.installed-dev $(shell find src/surefoot tests/native tests/pins -name '*.py' -o -name '*.json')
	PYTHONPATH=tests nice $(BIN)/python tests/native/record_pins.py $@.partial
	mv $@.partial $@

# The first processor has the integer dot product, and the second lacks it.
test-neon: build/kernel-calls build/pinned-calls
	@command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null || { \
		echo "This needs a cross compiler and qemu. On Debian, install g++-aarch64-linux-gnu and qemu-user." >&2; exit 1; }
	$(call build_kernel_check,neon,-DSUREFOOT_EXTENSION=OFF -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu max build/neon/kernel_check $<
	qemu-aarch64 -cpu cortex-a72 build/neon/kernel_check $<
	qemu-aarch64 -cpu max build/neon/kernel_check build/pinned-calls neon_dot
	qemu-aarch64 -cpu cortex-a72 build/neon/kernel_check build/pinned-calls neon

# The wheel is built from the sdist. auditwheel tags it with the oldest glibc that it runs on, which is about this system's.
wheel: .venv/.wheel-tools | compiler
	rm -rf build/wheel dist
	PIP_CONSTRAINT=$(CURDIR)/constraints.txt $(BIN)/python -m build --outdir build/wheel
	$(BIN)/auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

# These two install the wheel that is in dist/, each in an empty environment.
test-wheel: | $(BIN)/pip
	$(BIN)/python tests/installed.py --python $(PYTHON) --constraint constraints.txt dist/*.whl

test-lowest: | $(BIN)/pip
	$(BIN)/python tests/installed.py --python $(PYTHON) --lowest "$$(ls dist/*.whl)[audio,image,ray]"

# Says $(1), runs $(2), and shows its output only if it fails.
define quietly
	@echo "$(1)" >&2
	@{ $(2); } >$@.log 2>&1 || { cat $@.log >&2; exit 1; }
endef

# Without isolation the build tools keep their paths, so build/editable compiles only what has changed.
INSTALL_EDITABLE := $(INSTALL) --no-build-isolation --config-settings build-dir=build/editable --editable
BUILD_INPUTS := .venv/.build-tools CMakeLists.txt $(shell find csrc)

.venv/.installed: $(BUILD_INPUTS) | compiler
	$(call quietly,Installing Surefoot and compiling its kernels. The first time takes a few minutes.,$(INSTALL_EDITABLE) .)
	@touch $@

# The tests import a small part of these packages, which Python compiles as it goes.
# dflash's dependencies serve only its benchmarks.
# The newest Triton is pinned here, as a constraint would conflict with the one that PyPI's torch asks for.
.venv/.installed-dev: $(BUILD_INPUTS) | compiler
	$(call quietly,Installing Surefoot and what its tests need.,\
		$(INSTALL_EDITABLE) '.[dev]' --no-compile && $(INSTALL) --no-deps --no-compile dflash triton==3.9.0)
	@touch .venv/.installed $@

# The Triton that torch 2.11 brings, beside the pinned one. tests/gpu/test_compiles.py reads the code that it makes.
.venv/oldest-triton: | .venv/.build-tools
	$(call quietly,Installing Triton 3.6.,\
		$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target $@.partial triton==3.6.0)
	@mv $@.partial $@

.venv/.build-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(call quietly,Installing the build tools in .venv.,$(INSTALL) scikit-build-core nanobind cmake ninja)
	@touch $@

.venv/.wheel-tools: constraints.txt | $(BIN)/pip
	$(call quietly,Installing the tools that make a wheel.,$(INSTALL) build auditwheel patchelf)
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Surefoot needs Python 3.11 or newer, which '$(PYTHON)' is not. Name one: make PYTHON=python3.11" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null || { \
		echo "'$(PYTHON)' lacks its headers or its venv module. On Debian, install python3-dev and python3-venv." >&2; exit 1; }
	@$(PYTHON) -m venv .venv

compiler:
	@echo 'auto bits = std::bit_cast<int>(1.0f);' | $(CXX) -std=c++20 -include bit -fsyntax-only -x c++ - 2>/dev/null || { \
		echo "Surefoot needs a C++20 compiler, which '$(CXX)' is not. Install g++ 11 or newer, or set CXX." >&2; exit 1; }
