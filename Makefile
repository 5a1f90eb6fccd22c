# Every target sets up what it needs in .venv. Options go in ARGS: make bench ARGS="layer"

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
C_SOURCES := $(shell find backends/cpu -name '*.[ch]')

ifeq ($(shell uname -s),Linux)
EXTRAS := bench,cuda
NVRTC := $(VENV)/.nvrtc
else
EXTRAS := bench
endif

.PHONY: demo test lint bench setup

demo: setup
	$(BIN)/python examples/link_prediction.py $(ARGS)

# The workers share the cores, so torch's idle threads must sleep and not spin.
test: setup
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m opsdispatch.bench $(ARGS)

setup: $(VENV)/.tools $(NVRTC) $(VENV)/.package

# First and alone, so that no other package chooses torch's version.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	touch $@

# pykeen is here only for the UMLS graph in its wheel.
$(VENV)/.tools: requirements-dev.txt $(VENV)/.torch
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps pykeen==1.11.1
	touch $@

$(VENV)/.nvrtc: requirements-nvrtc.txt $(VENV)/.torch
	$(BIN)/python -c 'import sys, torch; sys.exit(torch.version.cuda is None)' \
		|| $(INSTALL) -r requirements-nvrtc.txt
	touch $@

# pykeen's missing dependencies are meant, so pip need not list them.
$(VENV)/.package: pyproject.toml $(C_SOURCES) $(VENV)/.torch | $(VENV)/.tools $(NVRTC)
	$(INSTALL) --no-warn-conflicts --editable '.[$(EXTRAS)]'
	touch $@

.NOTPARALLEL:
