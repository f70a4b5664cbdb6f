#   make conformance [JAX_TESTS=a/checkout/of/jax] [ARGS=--resume]   hold the NPU to JAX's own harnesses and tests

# On Linux the compiler is the driver's, which may be older than the user's OpenVINO.
OLDEST_COMPILER := 2026.0.0

.PHONY: conformance
conformance: $(VENV)/test.group $(VENV)/installed
	$(BIN)/python tests/conformance/run.py $(if $(JAX_TESTS),--jax-tests "$(patsubst ~/%,$(HOME)/%,$(JAX_TESTS))") $(ARGS)
	JAX_NPU_COMPILER=$(INTEL_COMPILER) $(BIN)/python tests/conformance/acceptance.py
	JAX_NPU_COMPILER=$$(PYTHON=$(BIN)/python tools/setup_npu_compiler.sh $(OLDEST_COMPILER)) \
	  $(BIN)/python tests/conformance/acceptance.py
