# The usual commands, over CMake. "make help" lists them.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
TEST_TARGETS ?= all
MUST_PASS ?=
PYTEST_FLAGS ?=
TORCH ?= yes
VENV ?= $(BUILD)/venv
DIST ?= dist
DIR ?= $(BUILD)

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all demo test test-c test-python test-tensorflow python-programs venv wheel soak gpu-check \
	install packages peers performance abi-check baselines lint lint-c lint-python format clean help

FOLDERS := api base bench engine examples ops planner policy tests tiers tools
UNITS = $(shell find $(FOLDERS) -name '*.c' -o -name '*.cc')
CODE = $(UNITS) $(shell find $(FOLDERS) -name '*.h' -o -name '*.cu' -o -name '*.cuh')
PYTHON_CODE = $(shell find $(FOLDERS) -name '*.py')

# A variable's path, quoted, with ~/ expanded in case the shell left it.
path = "$$(printf %s "$($(1))" | sed "s|^~/|$$HOME/|")"
data = "$$(test -z "$(EMBTIER_DATA)" || realpath -m $(call path,EMBTIER_DATA))"
# Takes check or install, and the groups that are needed beside the library's.
packages = sh cmake/packages.sh $(1) compiler cmake library $(2)
# Takes dependency groups, and optionally an ending for another environment than the usual.
venv = sh cmake/packages.sh install python && sh cmake/venv.sh "$(VENV)$(2)" $(1)
torch := $(if $(filter no,$(TORCH)),,torch)
# Takes whether to build the programs, and whether to build the tests.
configure = cmake -S . -B "$(BUILD)" --log-level=WARNING --no-warn-unused-cli \
	-DEMBTIER_PROGRAMS=$(1) -DEMBTIER_TESTS=$(2) \
	-DEMBTIER_DATA:PATH=$(data) $(CMAKE_FLAGS) >/dev/null
build = cmake --build "$(BUILD)" --parallel $(JOBS)
# Takes an environment.
python = EMBTIER_BUILD="$$(realpath "$(BUILD)")" PYTHONPATH="$(CURDIR)/api/python" EMBTIER_DATA=$(data) \
	"$(1)/bin/python"
pytest = $(call python,$(1)) -m pytest -q --basetemp "$(BUILD)/pytest"
# Takes check or record.
abi = $(call packages,install,python abi) && python3 tests/install/abi.py $(1) "$(BUILD)/lib/libembtier.so"
# Takes an environment.
names = EMBTIER_BUILD="$(BUILD)" PYTHONPATH=api/python "$(1)/bin/python" tests/install/names.py

all: ## Build the library and the programs, into build/lib and build/bin
	@$(call packages,check,programs)
	@$(call configure,ON,OFF)
	@$(build)

demo: ## Train a click model on a table larger than memory; DATA=file takes a Criteo log
	@$(call packages,install)
	@$(call configure,OFF,OFF)
	@$(build) --target demo
	@"$(BUILD)/bin/demo" --dir "$(BUILD)" $(DEMO_FLAGS) $(if $(DATA),-- $(call path,DATA))

test: ## Run all tests; EMBTIER_DATA=dir adds those on real data, TORCH=no skips PyTorch's
	@$(call packages,install,programs tests python redis)
	@# The download runs beside the compiler.
	@printf '%s\n' venv test-c | xargs -P 2 -n 1 $(MAKE)
	@$(MAKE) test-python

test-c: ## Run the C tests alone
	@$(call packages,install,programs tests)
	@$(call configure,ON,ON)
	@$(build) --target $(TEST_TARGETS)
	@MUST_PASS="$(MUST_PASS)" sh tests/ctest.sh "$(BUILD)" --parallel $(JOBS) $(CTEST_FLAGS)
	@test -n "$(EMBTIER_DATA)" || echo "The tests on real data were skipped: EMBTIER_DATA is not set."

test-python: venv python-programs ## Run the Python tests alone
	@$(call pytest,$(VENV)) $(if $(torch),,--ignore-glob 'tests/python/torch*') $(PYTEST_FLAGS)

test-tensorflow: python-programs ## Run the tests of Keras and of TFRA's files, on two TensorFlow builds
	@$(call venv,keras,-keras)
	@$(call pytest,$(VENV)-keras) tests/python/keras_api $(PYTEST_FLAGS)
	@$(call venv,tfra,-tfra)
	@$(call pytest,$(VENV)-tfra) tests/python/keras_api/test_keras_training.py $(PYTEST_FLAGS)
	@# In a process of its own, since importing TFRA changes Keras.
	@$(call pytest,$(VENV)-tfra) tests/python/tfra $(PYTEST_FLAGS)

python-programs:
	@$(call packages,install,programs redis)
	@$(call configure,ON,OFF)
	@$(build) --target embtier embtier_program tierbench >/dev/null

venv: ## Install what the Python tests need, into build/venv
	@$(call venv,test $(torch))

wheel: ## Build a Python wheel that holds all its libraries, into dist/
	@$(call packages,install,programs)
	@$(call venv,wheel)
	@rm -rf "$(BUILD)/wheel"
	@"$(VENV)/bin/uv" build --quiet --python "$(VENV)/bin/python" --out-dir "$(BUILD)/wheel"
	@PATH="$$(realpath "$(VENV)")/bin:$$PATH" auditwheel repair -w "$(DIST)" "$(BUILD)"/wheel/*.whl

soak: ## Run the long fault tests
	@$(call packages,install,programs tests)
	@$(call configure,ON,ON)
	@$(build) --target soak

gpu-check: ## Bundle the GPU tier's tests and benchmarks into dist/, and run them if there is a GPU
	@$(call packages,install,programs tests)
	@$(call configure,ON,ON)
	@# The tests' environment has PyTorch, if it has been made.
	@test -n "$$PYTHON" || test ! -x "$(VENV)/bin/python" || export PYTHON="$(VENV)/bin/python"; \
		sh tests/gpu/bundle.sh "$(BUILD)" "$(DIST)"

install: all ## Install under PREFIX=dir (default /usr/local)
	@cmake --install "$(BUILD)" --prefix "$$(realpath -ms $(call path,PREFIX))"

packages: ## Install the system packages that "make" needs
	@$(call packages,install,programs)

peers: ## Install the optional rivals of "tierbench compare", and build with them
	@$(call packages,install,programs peers redis)
	@# CMake remembers that it found no C++ compiler, and would not look again.
	@test ! -f "$(BUILD)/CMakeCache.txt" || \
		sed -i '/^CMAKE_CXX_COMPILER:.*NOTFOUND/s/^/#/' "$(BUILD)/CMakeCache.txt"
	@$(call configure,ON,OFF)
	@$(build)

abi-check: python-programs
	@$(call abi,check)

baselines: python-programs ## Record the C ABI, Python names, flags and JSON fields that later releases must keep
	@$(call abi,record)
	@$(call venv,test torch) && $(call names,$(VENV)) embtier embtier.torch
	@$(call python,$(VENV)) tests/install/programs.py
	@$(call venv,keras,-keras) && $(call names,$(VENV)-keras) embtier.keras

performance: peers ## Run the benchmarks in DIR=dir, and rewrite the docs' figures; PARTS=names picks
	@$(call venv,torch bench)
	@$(if $(filter keras tfra-train,$(or $(PARTS),keras)),$(call venv,tfra,-tfra))
	@$(call python,$(VENV)) bench/performance.py --build "$(BUILD)" --dir $(call path,DIR) \
		--data $(data) --tfra-python "$(VENV)-tfra/bin/python" $(PARTS)

lint: lint-c lint-python ## Check all code: clang-format, clang-tidy, ruff and mypy

lint-c:
	@$(call packages,install,programs tests peers lint)
	@clang-format --dry-run --Werror $(CODE)
	@$(call configure,ON,ON)
	@printf '%s\n' $(UNITS) | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p "$(BUILD)" \
		--extra-arg=-fno-caret-diagnostics

lint-python:
	@$(call venv,lint $(torch))
	@"$(VENV)/bin/ruff" check --no-cache --quiet $(PYTHON_CODE)
	@"$(VENV)/bin/ruff" format --no-cache --quiet --diff $(PYTHON_CODE)
	@"$(VENV)/bin/mypy" --cache-dir "$(BUILD)/mypy" $(if $(torch),,--exclude embtier/torch)

format: ## Format all code
	@clang-format -i $(CODE)
	@$(call venv,lint)
	@"$(VENV)/bin/ruff" format --no-cache --quiet $(PYTHON_CODE)

clean: ## Remove the build directory
	@test ! -e "$(BUILD)" || test -d "$(BUILD)/CMakeFiles" || test -f "$(BUILD)/venv/pyvenv.cfg" || \
		{ echo "$(BUILD) is not a build directory, so it stays" >&2; exit 1; }
	rm -rf "$(BUILD)"

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 17
