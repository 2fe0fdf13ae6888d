# `make demo` and `make test` set up .venv first, with JAX's GPU plugin where there is a driver.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

comma := ,
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
# CUDA 13 needs the driver 580, and no longer compiles for GPUs before sm_75, such as a V100.
OLDEST_GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]' | tr -d . | sort -n | head -1)
GPU_EXTRA := $(if $(DRIVER),$(comma)$(shell [ $(DRIVER) -ge 580 ] && [ $(or $(OLDEST_GPU),75) -ge 75 ] && echo cuda13 || echo cuda12))
TILE_EXTRA := $(if $(findstring cuda12,$(GPU_EXTRA)),,$(comma)tile)
EXTRAS ?= test$(TILE_EXTRA)$(GPU_EXTRA)
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint bench install

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest -n $(WORKERS) $(TESTS)

bench: install
	$(BIN)/python -m benchmarks --write

lint: install
	$(BIN)/python -m pip install --quiet ruff mypy clang-format
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p jaxkern
	$(BIN)/clang-format --dry-run --Werror $(filter %.cc %.h,$(NATIVE))

install: $(VENV)/installed

$(VENV)/installed: $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@
