PYTHON ?= python3
BIN := .venv/bin
EXTRAS := atari,data,envpool,export,minari,mlflow,mujoco,ray,sweeps,video,wandb,test
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test setup benchmark .box2d .packages

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers 2
	$(BIN)/pytest --numprocesses 2 $(ARGS)

setup: .venv/.extras

benchmark: .venv/.extras
	$(BIN)/python experiments/benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) swig setuptools
	$(MAKE) --jobs 2 --no-print-directory .box2d .packages
	touch $@ .venv/.core

# It has no wheel, and its build needs swig without saying so.
.box2d:
	PATH="$(CURDIR)/$(BIN):$$PATH" $(INSTALL) --no-deps --no-build-isolation box2d-py

# Hydra's Ray launcher asks for a cloudpickle that crashes this Python, and works with the newest.
.packages:
	$(INSTALL) --editable '.[$(EXTRAS)]'
	$(INSTALL) --no-deps hydra-ray-launcher
