#   make windows-test [ARGS='-k cache']   cross-compile the Windows wheel, and smoke-test it under Wine

.PHONY: windows-test
windows-test: $(VENV)/created
	PYTHON=$(BIN)/python tools/windows_test.sh $(ARGS)
