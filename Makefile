PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: setup demo test test-unit lint

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
	  echo "voxlens needs a C++ compiler to build pyworld. On Debian or Ubuntu: sudo apt install build-essential python3-dev. On macOS: xcode-select --install." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
	  echo "voxlens needs Python 3.15 or later. Name one, as in: make setup PYTHON=python3.15" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

# Two devices, unless the machine has exactly one GPU.
demo: setup
	$(BIN)/python cli.py fit --model stargan \
	  --trainer.devices $$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

test: $(VENV)/.installed-dev
	$(PYTEST)

test-unit: $(VENV)/.installed-dev
	$(PYTEST) tests/unit

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
