PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/.installed

.PHONY: run check engine

run: $(INSTALLED)
	$(VENV)/bin/invoke all $(ARGS)

check: $(INSTALLED)
	$(VENV)/bin/python -m nox --session lint typecheck tests installed

engine: $(INSTALLED)
	$(VENV)/bin/invoke build $(ARGS)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and \
		"error: gpuready needs Python 3.10 or later\nfix: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable .
	@touch $@
