#   make test-torchax     run the recipes of docs/libraries.md for PyTorch's models
#   make test-keras-hub   the same for KerasHub's `generate`
#   make test-qwix        the same for Qwix

.PHONY: test-torchax test-keras-hub test-qwix recipes-with-torchax recipes-with-the-zoo

# torchax needs an older PyTorch than the other targets use, so it gets its own environment.
test-torchax:
	$(MAKE) recipes-with-torchax VENV=$(VENV)-torchax

recipes-with-torchax: $(VENV)/torchax.group $(VENV)/installed
	$(BIN)/pytest tests/recipes/test_torchax.py $(ARGS)

test-keras-hub test-qwix: test-%:
	$(MAKE) recipes-with-the-zoo VENV=$(VENV)-zoo LIBRARY=$(subst -,_,$*)

recipes-with-the-zoo: $(VENV)/zoo.group $(VENV)/keras-hub $(VENV)/installed
	$(BIN)/pytest tests/recipes/test_$(LIBRARY).py $(ARGS)
