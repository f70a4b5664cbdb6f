# Each target sets up what it needs, in a virtual environment of the chosen interpreter's own.
#
#   make demo [PHOTO=cat.jpg]   classify a photo with ResNet-18
#   make chat [MODEL=name-or-folder] [COMPRESS=int8]  chat with SmolLM2, or another model of the Llama family
#   make transcribe AUDIO=talk.wav  turn speech into text with Whisper
#   make generate [PROMPT=...]  stream text from distilgpt2
#   make search FOLDER=notes QUERY='...'  rank the paragraphs of a folder's text files by meaning, with MiniLM
#   make embed [ARGS='"query" "one" "two"']  rank sentences in the same way
#   make test [ARGS='-k conv']  run the tests
#   make test-long              the slower ones: real weights, a sample of conformance, and `test-driver`
#   make test-driver [ARGS=tests]  only the tests that run on the stand-in for the NPU's driver, or any others
#   make stand-in               build that stand-in, and print the settings that use it
#   make test-models            the tests of real models, with all their layers
#   make test-grids             the combinations of parameters and the random programs that `make test` leaves out
#   make test-torchax           the recipes of docs/libraries.md for PyTorch's models; also test-keras-hub and test-qwix
#   make differential           compare 2,000 random models with the CPU backend
#   make differential-buckets   compare 2,000 random programs in buckets with their unpadded results
#   make bench [ARGS=resnet18]  times, memory, start-up and Intel's estimates, beside Intel's own route
#   make sweep [ARGS=dense-3d]  Intel's estimates of ordinary layers over their limits, to find those that crawl
#   make overhead               time tiny calls only; a part of `make bench`
#   make leaks                  watch memory and threads over many programs and calls
#   make sanitize               test the C++ under AddressSanitizer and LeakSanitizer
#   make oracle [BASE=commit]   show which models, host programs and reports differ from that commit's
#   make lint                   ruff, mypy, stubtest, import-linter and clang-format
#   make lint-includes          check the C++ includes with clang-tidy, and compile against libc++
#   make lint-workflows         actionlint
#   make upstream UPSTREAM=...  install the oldest, newest or nightly JAX and OpenVINO, and print their versions
#   make bazel-test             build the plugin with Bazel and test its PJRT table
#
# Each UPSTREAM has an environment of its own: `make upstream conformance UPSTREAM=oldest`.

PYTHON ?= python3
export OPENVINO_TELEMETRY_OPTOUT := 1

VERSION := $(shell "$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) and print(sys.version.split()[0])')
ifeq ($(VERSION),)
$(error $(PYTHON) is not Python 3.11 or later; name one that is, as in 'make test PYTHON=python3.12')
endif
VENV := .venv-$(VERSION)$(UPSTREAM:%=-%)
BIN := $(VENV)/bin
CXX_FILES := $(wildcard $(foreach folder,plugin plugin/python,$(folder)/*.cc $(folder)/*.h))
ACTIONLINT := build/actionlint/bin/actionlint
STAND_IN := $(CURDIR)/$(VENV)/stand-in
WITH_THE_STAND_IN = LD_LIBRARY_PATH="$(STAND_IN)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"
DRIVER_TESTS := tests/driver tests/plugin/test_lifetimes.py tests/runtime/arrays/test_any_sequence.py
LONG_TESTS := tests/conformance/test_sample.py $(patsubst %,tests/end_to_end/test_%.py,language_and_speech lora pretrained)
SANITIZED_TESTS := tests/plugin tests/runtime/arrays/test_any_sequence.py tests/runtime/execution/test_forwarding.py

# What stubtest says of every nanobind function or class. An allowlist of names would also hide one that is missing.
NANOBIND_QUIRKS := is not a function|metaclass differs|is a disjoint base|__init__ is inconsistent|__nb_enum__

# For a recipe: the Python that has Intel's compiler, set up on first use.
INTEL_COMPILER = $${JAX_NPU_TEST_COMPILER:-$$(PYTHON=$(BIN)/python tools/setup_npu_compiler.sh)}

# The oldest are the lower bounds in pyproject.toml.
oldest_REQUIREMENTS := jax==0.10.2 jaxlib==0.10.2 'openvino==2026.0.*'
newest_REQUIREMENTS := jax jaxlib openvino
nightly_REQUIREMENTS := --pre jax jaxlib openvino \
  --extra-index-url https://us-python.pkg.dev/ml-oss-artifacts-published/jax-public-nightly-artifacts-registry/simple/ \
  --extra-index-url https://storage.openvinotoolkit.org/simple/wheels/nightly

.PHONY: demo chat transcribe generate search embed test test-long test-driver stand-in test-models test-grids differential differential-buckets bench bench-in-environment sweep overhead leaks oracle sanitize sanitized-test lint lint-includes lint-workflows upstream bazel-test
.NOTPARALLEL: # two pips must not write to one environment

demo: $(VENV)/demo.group $(VENV)/installed
	$(BIN)/python examples/classify_image.py $(if $(PHOTO),"$(patsubst ~/%,$(HOME)/%,$(PHOTO))")

# Through the environment, so that quotes and dollars in the prompt reach the program as typed.
unexport PROMPT
generate: export PROMPT_AS_TYPED := $(value PROMPT)
generate: $(VENV)/demo.group $(VENV)/installed
	$(BIN)/python examples/generate_text.py $(ARGS) $${PROMPT_AS_TYPED:+-- "$$PROMPT_AS_TYPED"}

# These get their values in the same way. They use Transformers without PyTorch, which it would import or ask for.
unexport MODEL COMPRESS AUDIO
chat transcribe: export USE_TORCH := 0
chat transcribe: export TRANSFORMERS_NO_ADVISORY_WARNINGS := 1

chat: export MODEL_AS_TYPED := $(value MODEL)
chat: export COMPRESS_AS_TYPED := $(value COMPRESS)
chat: $(VENV)/chat.group $(VENV)/installed
	@$(BIN)/python examples/chat.py $${MODEL_AS_TYPED:+"--model=$$MODEL_AS_TYPED"} \
	  $${COMPRESS_AS_TYPED:+"--compress=$$COMPRESS_AS_TYPED"} $(ARGS)

transcribe: export AUDIO_AS_TYPED := $(value AUDIO)
transcribe: $(if $(value AUDIO),$(VENV)/transcribe.group $(VENV)/installed)
	$(if $(value AUDIO),,$(error name a sound file, as in 'make transcribe AUDIO=talk.wav'))
	@$(BIN)/python examples/transcribe.py $(ARGS) -- "$$AUDIO_AS_TYPED"

unexport FOLDER QUERY
CAN_SEARCH := $(and $(value FOLDER),$(value QUERY),yes)
search: export FOLDER_AS_TYPED := $(value FOLDER)
search: export QUERY_AS_TYPED := $(value QUERY)
search: $(if $(CAN_SEARCH),$(VENV)/search.group $(VENV)/installed)
	$(if $(CAN_SEARCH),,$(error name a folder and a query, as in "make search FOLDER=notes QUERY='battery life'"))
	@$(BIN)/python examples/search.py $(ARGS) "--folder=$$FOLDER_AS_TYPED" -- "$$QUERY_AS_TYPED"

SENTENCES := "How do I make my laptop's battery last longer?" "The bakery opens at seven." \
  "Dimming the screen saves power." "My computer runs out of charge by noon."
embed: $(VENV)/search.group $(VENV)/installed
	$(BIN)/python examples/search.py $(or $(ARGS),$(SENTENCES))

# An idle worker takes over tests that wait for the other, so that both end together.
IN_PARALLEL := --numprocesses 2 --dist worksteal
# The tests start hundreds of Pythons. Without cached bytecode, each would compile the package again.
test test-driver: export PYTHONDONTWRITEBYTECODE :=

# Without Intel's compiler, the tests that need it are left out. CI must not pass that way.
test: $(VENV)/test.group $(VENV)/installed
	compiler=$(INTEL_COMPILER) || [ "$$CI" != true ] && \
	JAX_NPU_TEST_COMPILER=$$compiler $(BIN)/pytest $(IN_PARALLEL) $(or $(ARGS),$(LONG_TESTS:%=--ignore=%))

test-long:
	$(MAKE) test ARGS='$(LONG_TESTS)'
	$(MAKE) test-driver

test-driver: $(VENV)/test.group stand-in
	$(WITH_THE_STAND_IN) $(BIN)/pytest --device npu $(IN_PARALLEL) $(or $(ARGS),$(DRIVER_TESTS))

# It is built every time, since it links to whichever OpenVINO is installed.
stand-in: $(VENV)/installed
	@headers=$$(tools/level_zero_headers.sh) && CXX="$(CXX)" $(BIN)/python tests/driver/stand_in/build.py "$$headers" "$(STAND_IN)"
	@echo 'export $(WITH_THE_STAND_IN) JAX_NPU_DEVICE=npu'

test-models: $(VENV)/test-models.group $(VENV)/installed
	@command -v espeak-ng >/dev/null || { echo "The tests of Whisper need speech: install espeak-ng" >&2; exit 1; }
	JAX_NPU_TEST_WHOLE_MODELS=1 $(BIN)/pytest $(patsubst %,tests/end_to_end/test_%.py,language_and_speech lora pretrained chat transcribe any_length exported_generation) $(ARGS)

test-grids: $(VENV)/test.group $(VENV)/installed
	$(BIN)/pytest $(IN_PARALLEL) --whole-grids -m thinned $(ARGS)
	JAX_NPU_TEST_GRAPHS=40 JAX_NPU_TEST_PROGRAMS=7 $(BIN)/pytest $(IN_PARALLEL) $(patsubst %,tests/end_to_end/test_%.py,random_graphs differential)

PROGRAMS ?= 2000
differential: $(VENV)/test.group $(VENV)/installed
	JAX_NPU_TEST_PROGRAMS=$(PROGRAMS) $(BIN)/pytest $(IN_PARALLEL) tests/end_to_end/test_differential.py $(ARGS)

differential-buckets: $(VENV)/test.group $(VENV)/installed
	JAX_NPU_TEST_PROGRAMS=$(PROGRAMS) $(BIN)/pytest $(IN_PARALLEL) tests/buckets/test_random_programs.py $(ARGS)

# The tests need Transformers 4 for its Flax models, and the benchmarks need 5, so they get their own environment.
bench:
	$(MAKE) bench-in-environment VENV=$(VENV)-bench

# Only the estimates get Intel's compiler: it would slow the emulator's first calls. If it cannot be set up, they try
# this Python's own OpenVINO.
bench-in-environment: $(VENV)/bench.group $(VENV)/installed $(if $(ARGS),,stand-in)
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/overhead.py)
	$(BIN)/python benchmarks/memory.py $(ARGS)
	$(BIN)/python benchmarks/startup.py $(ARGS)
	$(if $(ARGS),,$(WITH_THE_STAND_IN) JAX_NPU_DEVICE=npu $(BIN)/python benchmarks/startup.py --background)
	$(if $(ARGS),,$(BIN)/python benchmarks/resident.py)
	$(if $(ARGS),,$(WITH_THE_STAND_IN) JAX_NPU_DEVICE=npu $(BIN)/python benchmarks/resident.py --only memory)
	JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/estimates.py $(ARGS)
	JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/exported.py $(ARGS)
	$(if $(ARGS),,JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/quantized.py)
	$(if $(ARGS),,JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/generative.py)
	$(if $(ARGS),,JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/against_npuw.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/buckets.py times)
	$(if $(ARGS),,JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/buckets.py estimates)

sweep: $(VENV)/installed
	JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} $(BIN)/python benchmarks/sweep.py $(ARGS)

overhead: $(VENV)/installed
	$(BIN)/python benchmarks/overhead.py

leaks: $(VENV)/installed
	$(BIN)/python tools/leaks.py $(ARGS)

BASE ?= HEAD
oracle: $(VENV)/test.group $(VENV)/installed
	$(BIN)/python tools/oracle.py compare "$(BASE)" $(ARGS)

# An environment holds one build of the plugin, so this one gets its own.
sanitize:
	JAX_NPU_SANITIZE=1 $(MAKE) sanitized-test VENV=$(VENV)-sanitize

sanitized-test: $(VENV)/sanitize.group $(VENV)/installed
	CXX="$(CXX)" $(BIN)/python tools/sanitize.py $(or $(ARGS),$(SANITIZED_TESTS))

lint: $(VENV)/lint.group $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	! $(BIN)/stubtest jax_npu._plugin --concise 2>&1 | grep -Ev '$(NANOBIND_QUIRKS)'
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES) tests/plugin/*.cc tests/driver/stand_in/*.cc tests/driver/stand_in/*.h \
	  examples/without_jax/*.cc

lint-includes: $(VENV)/lint.group
	BIN=$(BIN) tools/check_includes.sh $(CXX_FILES)

lint-workflows: $(ACTIONLINT)
	$(ACTIONLINT) .github/workflows/*.yml

$(ACTIONLINT):
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/actionlint" --override-channels --channel conda-forge \
	  actionlint=1.7.12

# After the rest is installed, so that nothing moves these versions again.
upstream: $(VENV)/test.group $(VENV)/installed
	$(if $($(UPSTREAM)_REQUIREMENTS),,$(error set UPSTREAM to oldest, newest or nightly))
	$(BIN)/python -m pip install --quiet --upgrade $($(UPSTREAM)_REQUIREMENTS)
	$(BIN)/python tools/upstream_versions.py | tee -a $$GITHUB_OUTPUT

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
