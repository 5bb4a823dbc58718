PYTHON ?= python3
BIN := .venv/bin
EXTRAS := atari,box2d,data,envpool,export,minari,mlflow,mujoco,ray,sweeps,video,wandb,test
OPTIONS := --quiet --constraint constraints.txt
PIP := $(BIN)/python -m pip install $(OPTIONS)
# It takes half of pip's time over the extras.
UV := $(BIN)/uv pip install --python $(BIN)/python --system-certs $(OPTIONS)
export UV_COMPILE_BYTECODE ?= 1

.PHONY: train test setup benchmark .mypy .pytest

train: .venv/.core
	$(BIN)/python train.py $(ARGS)

test: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --jobs 2 --no-print-directory .mypy .pytest

.mypy:
	$(BIN)/mypy

.pytest:
	$(BIN)/pytest --numprocesses 2 $(ARGS)

setup: .venv/.extras

benchmark: .venv/.extras
	$(BIN)/python experiments/benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

# Hydra's Ray launcher asks for a cloudpickle that crashes this Python, and works with the newest.
.venv/.extras: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) 'uv>=0.14'
	$(UV) --editable '.[$(EXTRAS)]'
	$(UV) --no-deps hydra-ray-launcher
	touch $@ .venv/.core
