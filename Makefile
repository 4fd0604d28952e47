# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
JOBS ?= 2

# Serving needs only the kernels that this CPU runs, so its mark names the CPU. The rest need all of them, and the tools.
SERVABLE := $(VENV)/.servable-$(firstword $(shell grep -s -m1 -E '^(flags|Features)' /proc/cpuinfo | cksum))
INSTALLED := $(VENV)/.installed
SOURCES := pyproject.toml constraints.txt $(wildcard setup.py kernels/cpu/*.cpp kernels/cpu/*.h)

.PHONY: serve test quick lint install gpu-check

serve: $(SERVABLE)
	$(VENV)/bin/creche serve $(MODEL) $(ARGS)

# Left to find plugins, pytest would import those of unrelated packages, and rewrite each of their modules.
PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(VENV)/bin/python -m pytest -p hypothesispytest -p timeout -p trio -p xdist

test: $(INSTALLED)
	$(VENV)/bin/python -m compileall -q engine fuzz http kernels nursery src
	$(PYTEST) --numprocesses $(JOBS) --dist worksteal $(ARGS)

# These build and load checkpoints, which takes many seconds of imports.
ON_CHECKPOINTS := --ignore tests/engine/models --ignore tests/engine/processes

quick:
	$(MAKE) test ARGS='-m "not (model or triton or slow)" tests/nursery tests/engine tests/http $(ON_CHECKPOINTS)'

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

install: $(INSTALLED)

# Installs and downloads nothing. It runs in $(VENV) if that is set up, and else on $(PYTHON) as it is.
gpu-check:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(if $(wildcard $(INSTALLED) $(SERVABLE)),$(VENV)/bin/python,$(PYTHON)) bench/gpu_check.py $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# Python compiles a module when it first imports it, and most of these packages' modules are never imported.
$(SERVABLE): $(SOURCES) | $(VENV)/bin/pip
	@echo 'Installing creche and compiling its kernels for this CPU. That takes a minute or two, once.'
	rm -f $(INSTALLED) $(VENV)/.servable-* kernels/cpu/*.so
	CRECHE_BUILD=native $(VENV)/bin/pip install --no-compile --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): $(SOURCES) | $(VENV)/bin/pip
	@echo 'Installing creche and its tools, and compiling its kernels for every CPU. That takes a few minutes, once.'
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(SERVABLE)
