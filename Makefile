PYTHON ?= python3
BIN := .venv/bin
EXTRAS := atari,box2d,data,envpool,export,minari,mlflow,mujoco,ray,sweeps,video,wandb,test
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: train test setup benchmark

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 $(ARGS)

setup: .venv/.extras

benchmark: .venv/.extras
	$(BIN)/python experiments/benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$(EXTRAS)]'
	touch $@ .venv/.core
