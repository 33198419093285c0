# The interpreters that tests/install runs. A missing one is installed from conda-forge.

INTERPRETERS := $(CURDIR)/.venv/interpreters

.PHONY: test-install
test-install: .venv/.extra-$(TEST_EXTRA) .venv/.dev $(INTERPRETERS)/3.12.path $(INTERPRETERS)/3.15.path
	INTERPRETERS=$(INTERPRETERS) $(BIN)/pytest tests/install $(ARGS)

$(INTERPRETERS)/%.path:
	mkdir -p $(@D)
	python=$$(scripts/find-python $*) \
		|| { $(CONDA_CREATE) $(@D)/$* python=$* && python=$(@D)/$*/bin/python; } \
		&& echo "$$python" > $@
