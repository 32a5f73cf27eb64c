# `make run` and `make test` do all set-up themselves, in .venv.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt pyproject.toml
CXX_FILES := $(filter %.h %.cpp %.cu %.hip,$(NATIVE))
# The release that CI tests. Any from 2.11 works, as in: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
WERROR ?= OFF

.PHONY: build run test lint format check-cuda check-hip clean

run: build
	$(BIN)/ep run $(ARGS)

test: build
	$(BIN)/python -m pytest $(ARGS)

build: .venv/built

.venv/tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

.venv/built: .venv/tools $(NATIVE)
	$(BIN)/pip install --no-build-isolation --editable . --quiet \
	  -Cbuild-dir=build/dev -Ccmake.define.EP_WERROR=$(WERROR)
	cp build/dev/_core.pyi ep/
	@cat build/dev/backends.txt
	touch $@

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

# Neither check needs a GPU. Each gets its own toolchain and treats warnings as errors.
check-cuda: .venv/tools
	scripts/check-cuda.sh

check-hip: .venv/tools
	scripts/check-hip.sh

clean:
	rm -rf build .venv ep/_core.pyi
