# The usual commands, over CMake. "make help" lists them.

# Tests have a build of their own, with assertions. BUILD holds what users run, install and time.
BUILD ?= build
TEST_BUILD ?= $(BUILD)/test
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
.PHONY: all demo test test-c test-python test-trainers test-tensorflow test-keras test-tfra \
	c-programs python-programs venv wheel deploy-check soak gpu-check pmem-check arm64-check install \
	packages peers performance abi-check baselines lint lint-c lint-python format format-check clean help

# CMake reads this only when it makes a new build directory.
export CMAKE_GENERATOR ?= $(if $(shell command -v ninja),Ninja,Unix Makefiles)

FOLDERS := api base bench engine examples ops planner policy tensors tests tiers tools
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
cmake = cmake -S . --log-level=WARNING --no-warn-unused-cli
# Takes whether to build the programs.
configure = $(cmake) -B "$(BUILD)" -DEMBTIER_PROGRAMS=$(1) -DEMBTIER_TESTS=OFF $(CMAKE_FLAGS) >/dev/null
configure_tests = $(cmake) -B "$(TEST_BUILD)" -DEMBTIER_TESTS=ON -DEMBTIER_DATA:PATH=$(data) \
	$(CMAKE_FLAGS) >/dev/null
build = cmake --build "$(BUILD)" --parallel $(JOBS)
build_tests = cmake --build "$(TEST_BUILD)" --parallel $(JOBS)
# Takes an environment, and the build whose library it loads.
python = EMBTIER_BUILD="$$(realpath "$(2)")" PYTHONPATH="$(CURDIR)/api/python" EMBTIER_DATA=$(data) \
	"$(1)/bin/python"
# Takes the ending of an environment. Each has its own scratch folder, so two can run at once.
pytest = $(call python,$(VENV)$(1),$(TEST_BUILD)) -m pytest -q --basetemp "$(TEST_BUILD)/pytest$(1)"
# Takes targets, and makes them at the same time.
in_parallel = printf '%s\n' $(1) | xargs -P 0 -n 1 $(MAKE)
# Takes check or record.
abi = $(call packages,install,python abi) && python3 tests/install/abi.py $(1) "$(BUILD)/lib/libembtier.so"
# Takes an environment.
names = EMBTIER_BUILD="$(BUILD)" PYTHONPATH=api/python "$(1)/bin/python" tests/install/names.py

all: ## Build the library and the programs, into build/lib and build/bin
	@$(call packages,check,programs)
	@$(call configure,ON)
	@$(build)

demo: ## Train a click model on a table larger than memory; DATA=file takes a Criteo log
	@$(call packages,install)
	@$(call configure,OFF)
	@$(build) --target demo
	@"$(BUILD)/bin/demo" --dir "$(BUILD)" $(DEMO_FLAGS) $(if $(DATA),-- $(call path,DATA))

test: ## Run all tests; EMBTIER_DATA=dir adds those on real data, TORCH=no skips PyTorch's
	@$(call packages,install,programs tests python redis)
	@# The download runs beside the compiler.
	@$(call in_parallel,venv c-programs)
	@# The C tests mostly wait for the disk, and the Python tests for the CPU.
	@$(call in_parallel,test-c test-python) -o venv -o c-programs -o python-programs

c-programs:
	@$(call packages,install,programs tests)
	@$(configure_tests)
	@$(build_tests) --target $(TEST_TARGETS)

test-c: c-programs ## Run the C tests alone
	@# Many tests wait for the disk, so more of them run at once than there are cores.
	@MUST_PASS="$(MUST_PASS)" sh tests/ctest.sh "$(TEST_BUILD)" --parallel $$(($(JOBS) * 3 / 2)) $(CTEST_FLAGS)
	@test -n "$(EMBTIER_DATA)" || echo "The tests on real data were skipped: EMBTIER_DATA is not set."

test-python: venv python-programs ## Run the Python tests alone
	@$(call pytest) --numprocesses $(JOBS) --dist worksteal \
		$(if $(torch),,--ignore-glob 'tests/python/torch*') $(PYTEST_FLAGS)

test-trainers: python-programs ## Run the tests under Lightning, Hugging Face's trainers and TorchRec
	@$(call venv,test torch trainers)
	@$(call pytest) --numprocesses $(JOBS) --dist loadfile tests/python/trainers $(PYTEST_FLAGS)

test-tensorflow: python-programs ## Run the tests of Keras and of TFRA's files, on two TensorFlow builds
	@$(call packages,install,python)
	@$(call in_parallel,test-keras test-tfra)

test-keras:
	@$(call venv,keras,-keras)
	@$(call pytest,-keras) tests/python/keras_api $(PYTEST_FLAGS)

test-tfra:
	@$(call venv,tfra,-tfra)
	@$(call pytest,-tfra) tests/python/keras_api/test_keras_training.py $(PYTEST_FLAGS)
	@# In a process of its own, since importing TFRA changes Keras.
	@$(call pytest,-tfra) tests/python/tfra $(PYTEST_FLAGS)

python-programs:
	@$(call packages,install,programs tests redis)
	@$(configure_tests)
	@$(build_tests) --target embtier embtier_program tierbench embtier_simulated

venv: ## Install what the Python tests need, into build/venv
	@$(call venv,test $(torch))

wheel: ## Build a Python wheel that holds all its libraries, into dist/
	@$(call packages,install,programs)
	@$(call venv,wheel)
	@rm -rf "$(BUILD)/wheel"
	@"$(VENV)/bin/uv" build --quiet --python "$(VENV)/bin/python" --out-dir "$(BUILD)/wheel"
	@PATH="$$(realpath "$(VENV)")/bin:$$PATH" auditwheel repair -w "$(DIST)" "$(BUILD)"/wheel/*.whl

deploy-check: wheel python-programs ## Serve the exported examples without PyTorch, and from Triton; needs EMBTIER_DATA
	@$(call venv,test torch trainers) && $(call venv,keras,-keras) && $(call venv,triton,-triton)
	@"$(VENV)/bin/uv" pip install --quiet --python "$(VENV)-triton/bin/python" --no-deps --no-index \
		--reinstall --find-links "$(DIST)" embtier
	@EMBTIER_VENV="$$(realpath -s "$(VENV)")" $(call pytest) tests/python/deploy $(PYTEST_FLAGS)

soak: ## Run the long fault tests
	@$(call packages,install,programs tests)
	@$(configure_tests)
	@$(build_tests) --target soak

gpu-check: ## Bundle the GPU tier's tests and benchmarks into dist/, and run them if there is a GPU
	@$(call packages,install,programs tests)
	@$(call configure,ON)
	@$(configure_tests)
	@# The tests' environment has PyTorch, if it has been made.
	@test -n "$$PYTHON" || test ! -x "$(VENV)/bin/python" || export PYTHON="$(VENV)/bin/python"; \
		sh tests/gpu/bundle.sh "$(BUILD)" "$(TEST_BUILD)" "$(DIST)"

pmem-check: ## Run the PMEM tests in a QEMU guest with an NVDIMM
	@$(call packages,install,programs tests guest)
	@$(configure_tests)
	@$(build_tests) --target test_nvdimm test_engine_tiers test_kills
	@sh tests/platforms/pmem.sh "$(TEST_BUILD)" "$(BUILD)/pmem"

arm64-check: ## Run the C tests for arm64 under qemu-user, and pass stores between the architectures
	@$(call packages,install,programs tests neon)
	@$(configure_tests)
	@$(build_tests) --target test_exchange test_fixture
	@sh tests/platforms/arm64.sh "$(TEST_BUILD)" "$(BUILD)/arm64" $(CTEST_FLAGS)

install: all ## Install under PREFIX=dir (default /usr/local)
	@cmake --install "$(BUILD)" --prefix "$$(realpath -ms $(call path,PREFIX))"

packages: ## Install the system packages that "make" needs
	@$(call packages,install,programs)

peers: ## Install the optional rivals of "tierbench compare", and build with them
	@$(call packages,install,programs peers redis)
	@# CMake remembers that it found no C++ compiler, and would not look again.
	@test ! -f "$(BUILD)/CMakeCache.txt" || \
		sed -i '/^CMAKE_CXX_COMPILER:.*NOTFOUND/s/^/#/' "$(BUILD)/CMakeCache.txt"
	@$(call configure,ON)
	@$(build)

abi-check: packages all
	@$(call abi,check)

baselines: packages all ## Record the C ABI, Python names, flags and JSON fields that later releases must keep
	@$(call abi,record)
	@$(call venv,test torch) && $(call names,$(VENV)) embtier embtier.torch
	@$(call python,$(VENV),$(BUILD)) tests/install/programs.py
	@$(call venv,keras,-keras) && $(call names,$(VENV)-keras) embtier.keras

performance: peers ## Run the benchmarks in DIR=dir, and rewrite the docs' figures; PARTS=names picks
	@$(call venv,torch bench)
	@$(if $(filter attached%,$(or $(PARTS),attached)),$(call packages,install,text))
	@$(if $(filter keras tfra-train remote,$(or $(PARTS),keras)),$(call venv,tfra,-tfra))
	@$(call python,$(VENV),$(BUILD)) bench/performance.py --build "$(BUILD)" --dir $(call path,DIR) \
		--data $(data) --tfra-python "$(VENV)-tfra/bin/python" $(PARTS)

lint: format-check lint-c lint-python ## Check all code: clang-format, clang-tidy, ruff and mypy

lint-c:
	@$(call packages,install,programs tests peers lint)
	@$(configure_tests)
	@printf '%s\n' $(UNITS) | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p "$(TEST_BUILD)" \
		--extra-arg=-fno-caret-diagnostics

lint-python:
	@$(call venv,lint $(torch))
	@"$(VENV)/bin/ruff" check --no-cache --quiet $(PYTHON_CODE)
	@"$(VENV)/bin/mypy" --cache-dir "$(BUILD)/mypy" $(if $(torch),,--exclude embtier/torch)

format: ## Format all code
	@clang-format -i $(CODE)
	@$(call venv,lint)
	@"$(VENV)/bin/ruff" format --no-cache --quiet $(PYTHON_CODE)

format-check: ## Check that all code is formatted
	@$(call packages,install,lint)
	@clang-format --dry-run --Werror $(CODE)
	@$(call venv,lint)
	@"$(VENV)/bin/ruff" format --no-cache --quiet --diff $(PYTHON_CODE)

clean: ## Remove the build directory
	@test ! -e "$(BUILD)" || test -d "$(BUILD)/CMakeFiles" || test -d "$(BUILD)/test/CMakeFiles" || \
		test -f "$(BUILD)/venv/pyvenv.cfg" || \
		{ echo "$(BUILD) is not a build directory, so it stays" >&2; exit 1; }
	rm -rf "$(BUILD)"

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 17
