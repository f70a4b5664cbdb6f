#   make conformance [JAX_TESTS=a/checkout/of/jax] [ARGS=--resume]   hold the NPU to JAX's own harnesses and tests

.PHONY: conformance
conformance: $(VENV)/test.group $(VENV)/installed
	$(BIN)/python tests/conformance/run.py $(if $(JAX_TESTS),--jax-tests "$(patsubst ~/%,$(HOME)/%,$(JAX_TESTS))") $(ARGS)
	JAX_NPU_COMPILER=$(INTEL_COMPILER) $(BIN)/python tests/conformance/acceptance.py
