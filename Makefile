# Each target sets up what it needs, in a virtual environment of the chosen interpreter's own.
#
#   make demo [PHOTO=cat.jpg]   classify a photo with ResNet-18
#   make test [ARGS='-k conv']  run the tests
#   make bench [ARGS=resnet18]  time jax-npu beside native OpenVINO and JAX's CPU backend
#   make lint                   ruff, mypy and clang-format
#   make bazel-test             build the plugin with Bazel and test its PJRT table

PYTHON ?= python3
export OPENVINO_TELEMETRY_OPTOUT := 1

VERSION := $(shell "$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) and print(sys.version.split()[0])')
ifeq ($(VERSION),)
$(error $(PYTHON) is not Python 3.11 or later; name one that is, as in 'make test PYTHON=python3.12')
endif
VENV := .venv-$(VERSION)
BIN := $(VENV)/bin
CXX_FILES := $(wildcard $(foreach folder,plugin plugin/python,$(folder)/*.cc $(folder)/*.h))

.PHONY: demo test bench lint bazel-test
.NOTPARALLEL: # two pips must not write to one environment

demo: $(VENV)/demo.group $(VENV)/installed
	$(BIN)/python examples/classify_image.py $(if $(PHOTO),"$(patsubst ~/%,$(HOME)/%,$(PHOTO))")

# Without Intel's compiler, the tests that need it skip. CI must not pass that way.
test: $(VENV)/test.group $(VENV)/installed
	compiler=$${JAX_NPU_TEST_COMPILER:-$$(PYTHON=$(BIN)/python tools/setup_npu_compiler.sh)} || [ "$$CI" != true ] && \
	JAX_NPU_TEST_COMPILER=$$compiler $(BIN)/pytest $(ARGS)

bench: $(VENV)/bench.group $(VENV)/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

lint: $(VENV)/lint.group $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES) tests/plugin/*.cc

bazel-test: $(VENV)/created
	PYTHON="$(CURDIR)/$(BIN)/python" tools/bazel.sh test $(ARGS) //:all

$(VENV)/created:
	"$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1' # for --group
	@touch $@

$(VENV)/%.group: pyproject.toml $(VENV)/created
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@

$(VENV)/installed: pyproject.toml CMakeLists.txt $(CXX_FILES) plugin/exports.lds $(VENV)/created
	@command -v $(CXX) >/dev/null || { echo "The plugin needs a C++17 compiler: install g++, or set CXX" >&2; exit 1; }
	@touch $@.new # dated before the build, so that an edit made during it counts as a change
	$(BIN)/python -m pip install --quiet --editable .
	@mv $@.new $@

include $(wildcard *.mk)
