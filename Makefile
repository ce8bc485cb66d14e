# A short front for CMake.
#
#   make           the library, the tests and build/epflow-bench
#   make demo      a whole MoE layer on 4 ranks
#   make check     the quick C tests on the CPU: under a minute on 2 cores, once built
#   make test      all tests: test-c, then test-python
#   make sanitize  the CPU suites under the address, undefined-behaviour and thread sanitizers
#   make emulated  the GPU's kernels on the CPU, at 32 and 64 lanes, under the address sanitizer
#   make hip       the experimental HIP back end, and its tests that need no GPU; needs ROCm
#   make test-amd  all tests and epflow check on AMD GPUs; VENV must have PyTorch for ROCm
#   make install   into PREFIX; DESTDIR is honoured
#   make lint      the formatters' and linters' checks
#   make clean

BUILD ?= build
PREFIX ?= /usr/local
# For example -DEPFLOW_CUDA=OFF, or -DCMAKE_CUDA_ARCHITECTURES=90 for one GPU generation.
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc)
PYTHON ?= python3
# The Python environment that tools and the package are installed into. It is made if missing.
VENV ?= .venv

PIP_INSTALL = $(VENV)/bin/python -m pip install --quiet

# The machine's CMake if it is 3.24 or later, and otherwise one installed into VENV.
ifeq ($(shell cmake --version 2>/dev/null | grep -Ec 'version (3\.(2[4-9]|[3-9][0-9])|[4-9])\.'),1)
CMAKE_FOLDER := $(dir $(shell command -v cmake))
else
CMAKE_FOLDER := $(VENV)/bin/
endif
CMAKE := $(CMAKE_FOLDER)cmake
CTEST = $(CMAKE_FOLDER)ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

SANITIZE = PATH="$(abspath $(CMAKE_FOLDER)):$$PATH" tests/sanitize.sh

SOURCES = git ls-files --cached --others --exclude-standard

.PHONY: all configure demo check test test-c python-package test-python sanitize emulated
.PHONY: hip test-amd install clean lint lint-tools lint-python lint-c
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all: configure
	$(CMAKE) --build $(BUILD) --parallel $(JOBS)

configure: | $(CMAKE)
	$(CMAKE) -S . -B $(BUILD) $(CMAKE_FLAGS)

demo: configure
	$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target moe_layer
	$(BUILD)/examples/moe_layer

check: all
	$(CTEST) --parallel $(JOBS) -L '^cpu$$' -L '^quick$$'

test: test-c test-python

test-c: all
	$(CTEST)

sanitize: | $(CMAKE)
	$(SANITIZE) address $(BUILD)/address $(CMAKE_FLAGS)
	$(SANITIZE) thread $(BUILD)/thread $(CMAKE_FLAGS)

emulated: | $(CMAKE)
	$(SANITIZE) emulated $(BUILD)/emulated $(CMAKE_FLAGS)

hip: | $(CMAKE)
	$(CMAKE) -S . -B $(BUILD)/hip -DEPFLOW_HIP=ON $(CMAKE_FLAGS)
	$(CMAKE) --build $(BUILD)/hip --parallel $(JOBS) --target hip_tests
	$(CMAKE_FOLDER)ctest --test-dir $(BUILD)/hip --output-on-failure --no-tests=error \
	    -R '^(hip\.|install\.(exports|dependencies))'

test-amd: | $(CMAKE)
	PATH="$(abspath $(CMAKE_FOLDER)):$$PATH" tests/device/on_amd.sh $(VENV)/bin/python \
	    $(BUILD)/hip $(CMAKE_FLAGS)

python-package: | $(VENV)/bin/pip
	$(PIP_INSTALL) '.[test]'

test-python: python-package
	$(VENV)/bin/python -m pytest

install: configure
	$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target epflow
	$(CMAKE) --install $(BUILD) --prefix "$(PREFIX)"

lint: lint-python lint-c

lint-tools: | $(VENV)/bin/pip
	$(PIP_INSTALL) ruff mypy types-PyYAML

lint-python: python-package lint-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# clang-tidy takes the C files: it cannot parse the CUDA toolkit's device headers. Those that
# need HIP's headers are left to .ci/run.
lint-c: | $(CMAKE) $(VENV)/bin/pip
	$(SOURCES) '*.c' '*.h' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	$(CMAKE) -S . -B $(BUILD)/lint $(CMAKE_FLAGS) -DEPFLOW_PYTHON=ON \
	    -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	$(SOURCES) '*.c' | grep -Ev '[/_]hip[/.]' | xargs -P $(JOBS) -n 4 clang-tidy -p $(BUILD)/lint --quiet

clean:
	rm -rf $(BUILD)

$(VENV)/bin/pip:
	@$(PYTHON) -m venv $(VENV) || { echo "Cannot make a Python environment in $(VENV)." \
	    "Install Python 3 with its venv module (Debian, Ubuntu: apt-get install python3-venv)." >&2; \
	    exit 1; }

$(VENV)/bin/cmake:
	@echo "CMake 3.24 or later was not found, so it is being installed into $(VENV)."
	@{ test -e $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV); } && $(PIP_INSTALL) 'cmake>=3.24' || { \
	    echo "That failed. Install CMake 3.24 or later (Debian 12, Ubuntu 24.04: apt-get install" \
	    "cmake), or Python 3 with its venv module, and run make again." >&2; exit 1; }
