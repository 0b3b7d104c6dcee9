PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/.installed
NOX := $(VENV)/bin/python -m nox

.PHONY: run check static torch engine

run: $(INSTALLED)
	$(VENV)/bin/invoke all $(ARGS)

# The static checks and the installation of torch each use one core, so they run side by side.
check: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs=2 static torch
	$(NOX) --session tests

static: $(INSTALLED)
	$(NOX) --session lint typecheck

torch: $(INSTALLED)
	@test -n "$$GPUREADY_TEST_PYTHON" || $(VENV)/bin/gpuready setup

engine: $(INSTALLED)
	$(VENV)/bin/invoke build $(ARGS)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and \
		"error: gpuready needs Python 3.10 or later\nfix: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable .
	@touch $@
