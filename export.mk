#   make export   write ResNet-18 and MiniLM as OpenVINO models, and run them without JAX, from Python and C++

.PHONY: export run-without-jax

EXPORTED := build/export

export: $(VENV)/demo.group $(VENV)/installed
	$(BIN)/python examples/export.py $(EXPORTED)
	@$(MAKE) --no-print-directory run-without-jax VENV=$(VENV)-without-jax

run-without-jax: $(VENV)/without-jax.group $(VENV)/classify/classify
	$(BIN)/python examples/without_jax/classify.py $(EXPORTED) $(EXPORTED)/cat.png
	$(BIN)/python examples/without_jax/rank.py $(EXPORTED) $(SENTENCES)
	$(VENV)/classify/classify $(EXPORTED) $(EXPORTED)/cat.rgb

# It is built inside the environment, since it links to that environment's OpenVINO.
$(VENV)/classify/classify: examples/without_jax/classify.cc examples/without_jax/CMakeLists.txt $(VENV)/without-jax.group
	packages=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))') && \
	CXX="$(CXX)" $(BIN)/cmake -S examples/without_jax -B $(@D) -DOpenVINO_DIR="$$packages/openvino/cmake" >/dev/null
	$(BIN)/cmake --build $(@D) >/dev/null
	@touch $@
