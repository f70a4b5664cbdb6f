#   make zoo [ARGS='unet mixtral']   how much of other people's models runs on the device, and how exactly
#   make zoo-buckets [ARGS=bert]     which of them take a batch, a length or an image size that varies
#   make zoo-exported [ARGS=bert]    which of them `to_openvino` exports, and what Intel's compiler makes of the files
#   make zoo-generation [ARGS='qwen3 --verbose']   what a token costs through each library's own call
#   make zoo-torchax                 that table's row for torchax

.PHONY: zoo zoo-buckets zoo-exported zoo-generation zoo-torchax
.PHONY: zoo-in-environment zoo-buckets-in-environment zoo-exported-in-environment zoo-generation-in-environment zoo-torchax-in-environment

RUN_THE_ZOO = JAX_NPU_COMPILER=$${JAX_NPU_COMPILER:-$(INTEL_COMPILER)} PYTHONPATH=benchmarks $(BIN)/python -m zoo

# KerasHub needs an older Keras than the tests use, so the zoo gets its own environment.
zoo zoo-buckets zoo-exported zoo-generation:
	$(MAKE) $@-in-environment VENV=$(VENV)-zoo

zoo-torchax:
	$(MAKE) $@-in-environment VENV=$(VENV)-torchax

zoo-in-environment: $(VENV)/zoo.group $(VENV)/keras-hub $(VENV)/installed
	$(RUN_THE_ZOO) $(ARGS)

zoo-buckets-in-environment: $(VENV)/zoo.group $(VENV)/keras-hub $(VENV)/installed
	PYTHONPATH=benchmarks $(BIN)/python -m zoo.buckets $(ARGS)

zoo-exported-in-environment: $(VENV)/zoo.group $(VENV)/keras-hub $(VENV)/installed
	$(RUN_THE_ZOO).exported $(ARGS)

zoo-generation-in-environment: $(VENV)/zoo.group $(VENV)/keras-hub $(VENV)/installed
	$(RUN_THE_ZOO).generation $(ARGS)

zoo-torchax-in-environment: $(VENV)/torchax.group $(VENV)/installed
	$(RUN_THE_ZOO).generation $(ARGS)

# Its dependencies include TensorFlow, which its models do not need.
$(VENV)/keras-hub: pyproject.toml $(VENV)/zoo.group
	$(BIN)/python -m pip install --quiet --no-deps --group zoo-keras-hub
	@touch $@
