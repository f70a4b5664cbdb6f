#   make zoo [ARGS='unet mixtral']   how much of other people's models runs on the device, and how exactly

.PHONY: zoo zoo-in-environment

# KerasHub needs an older Keras than the tests use, so the zoo gets its own environment.
zoo:
	$(MAKE) zoo-in-environment VENV=$(VENV)-zoo

zoo-in-environment: $(VENV)/zoo.group $(VENV)/keras-hub $(VENV)/installed
	JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} PYTHONPATH=benchmarks $(BIN)/python -m zoo $(ARGS)

# Its dependencies include TensorFlow, which its models do not need.
$(VENV)/keras-hub: pyproject.toml $(VENV)/zoo.group
	$(BIN)/python -m pip install --quiet --no-deps --group zoo-keras-hub
	@touch $@
