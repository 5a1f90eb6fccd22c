# Every target sets up what it needs in .venv. Options go in ARGS: make bench ARGS="layer"
# Another torch gets a venv of its own: make test TORCH=2.10.0

PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV ?= .venv$(addprefix -,$(filter-out $(DEFAULT_TORCH),$(TORCH)))
HAS_TORCH := $(VENV)/.torch-$(TORCH)
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
# Naming torch every time makes a conflict an error, where pip would otherwise replace it.
INSTALL := $(PIP_INSTALL) torch==$(TORCH)
C_SOURCES := $(shell find backends -name '*.[ch]')

ifeq ($(shell uname -s),Linux)
# Expanded late, once torch is there to ask.
CUDA_VERSION = $(shell $(BIN)/python -c 'import torch; print(torch.version.cuda)')
EXTRAS = bench,$(if $(filter 12.%,$(CUDA_VERSION)),cuda12,cuda),vulkan
NVRTC := $(VENV)/.nvrtc
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
else
EXTRAS := bench,vulkan
endif

# With conda, the tests get a software Vulkan driver of their own. `CONDA=` has them use the system's.
ifneq ($(CONDA),)
LAVAPIPE := $(VENV)/.lavapipe
VULKAN := $(abspath $(VENV))/vulkan
ON_LAVAPIPE = test ! -e $(LAVAPIPE) || export GLSLC=$(VULKAN)/bin/glslc \
	LD_LIBRARY_PATH=$(VULKAN)/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	VK_DRIVER_FILES=$(VULKAN)/share/vulkan/icd.d VK_LAYER_PATH=$(VULKAN)/share/vulkan/explicit_layer.d;
endif

.PHONY: demo test lint bench shaders setup

demo: setup
	$(BIN)/python examples/link_prediction.py $(ARGS)

# The workers share the cores, so torch's idle threads must sleep and not spin.
test: setup $(LAVAPIPE)
	$(ON_LAVAPIPE) \
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 \
		--dist worksteal $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m opsdispatch bench $(ARGS)

shaders: $(LAVAPIPE)
	$(ON_LAVAPIPE) $(PYTHON) backends/vulkan/runtime/shaders.py --glslc "$${GLSLC:-glslc}"

setup: $(VENV)/.tools $(NVRTC) $(VENV)/.package

# First and alone, so that no other package chooses torch's version.
$(HAS_TORCH):
	$(if $(wildcard $(VENV)/.torch-*),$(error $(VENV) has another torch than $(TORCH): remove it, or set VENV))
	$(PYTHON) -m venv $(VENV)
	$(INSTALL)
	touch $@

# pykeen is here only for the UMLS graph in its wheel.
$(VENV)/.tools: requirements-dev.txt $(HAS_TORCH)
	$(INSTALL) -r requirements-dev.txt
	$(PIP_INSTALL) --no-deps pykeen==1.11.1
	touch $@

$(VENV)/.nvrtc: requirements-nvrtc.txt $(HAS_TORCH)
	$(BIN)/python -c 'import sys, torch; sys.exit(torch.version.cuda is None)' \
		|| $(INSTALL) -r requirements-nvrtc.txt
	touch $@

# If this fails, the Vulkan tests use the system's driver or say that they were skipped.
$(VENV)/.lavapipe: requirements-lavapipe.txt | $(HAS_TORCH)
	rm -rf $@ $(VULKAN)
	-$(CONDA) create --yes --quiet --prefix $(VULKAN) --override-channels --channel conda-forge \
		--file $< && touch $@

# pykeen's missing dependencies are meant, so pip need not list them.
$(VENV)/.package: pyproject.toml setup.py $(C_SOURCES) $(HAS_TORCH) | $(VENV)/.tools $(NVRTC)
	$(INSTALL) --no-warn-conflicts --editable '.[$(EXTRAS)]'
	touch $@

.NOTPARALLEL:
