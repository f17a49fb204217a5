.PHONY: test-course

test-course: $(DEV) ## Check every assignment's starter, solution and typical mistakes, and the three bundles
	$(BIN)/pytest -m slow tests/course $(ARGS)
