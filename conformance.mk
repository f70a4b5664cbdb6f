#   make conformance [JAX_TESTS=a/checkout/of/jax] [ARGS=--resume]   hold the NPU to JAX's own harnesses and tests
#   make conformance-of-compilers [ARGS='rotary --platforms 4000']   its last part: Intel's compilers keep our meaning

# On Linux the compiler is the driver's, which may be older than the user's OpenVINO.
OLDEST_COMPILER := 2026.0.0
NEWER_PLATFORMS := 5020 6010

.PHONY: conformance conformance-of-compilers
conformance: $(VENV)/test.group $(VENV)/installed
	$(BIN)/python tests/conformance/run.py $(if $(JAX_TESTS),--jax-tests "$(patsubst ~/%,$(HOME)/%,$(JAX_TESTS))") $(ARGS)
	$(MAKE) conformance-of-compilers ARGS=

conformance-of-compilers: $(VENV)/test.group $(VENV)/installed
	newest=$(INTEL_COMPILER) && oldest=$$(PYTHON=$(BIN)/python tools/setup_npu_compiler.sh $(OLDEST_COMPILER)) && \
	export PYTHONPATH=tests && for script in conformance.acceptance conformance.meaning conformance.hostless_ops; do \
	  JAX_NPU_COMPILER=$$newest $(BIN)/python -m $$script $(ARGS) || failed=1; \
	  JAX_NPU_COMPILER=$$oldest $(BIN)/python -m $$script $(ARGS) --without $(NEWER_PLATFORMS) || failed=1; \
	done && [ -z "$$failed" ]
