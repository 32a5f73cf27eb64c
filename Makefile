# `make run` and `make test` do all set-up themselves, in .venv.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt pyproject.toml
CXX_FILES := $(filter %.h %.cpp %.cu %.hip,$(NATIVE) $(wildcard launch/kernels/* tests/native/* \
  tests/native/stress/* tests/stand_ins/*))
# The release that CI tests. Any from 2.11 works, as in: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
WERROR ?= OFF
CXX_FILES += $(shell find tests/wavefront tests/gemm/fake_lt -type f)

SETTINGS := $(WERROR) $(EP_CUDA) $(EP_HIP) $(EP_CUDA_ARCHITECTURES) $(EP_HIP_ARCHITECTURES) \
  $(EP_FABRIC) $(LIBFABRIC_ROOT) $(ROCM_PATH) $(wildcard /usr/include/rdma/fabric.h)
INSTALL := $(BIN)/pip install --no-build-isolation --editable . --quiet \
  -Cbuild-dir=build/dev -Ccmake.define.EP_WERROR=$(WERROR)

.PHONY: build run test native-tests bench-fabric wheel lint format check check-slow-tests \
  check-cuda check-hip check-install check-verbs check-sanitizers check-model clean always

run: build
	$(BIN)/ep run $(ARGS)

test: native-tests
	$(BIN)/python -m pytest $(ARGS)

# The packages come first, since the build looks for libfabric's headers.
native-tests:
	@scripts/test-packages.sh
	@$(MAKE) --no-print-directory build
	$(BIN)/cmake --build build/dev --target native_tests

bench-fabric: native-tests
	@test -x build/dev/native/transport_bench || { cat build/dev/backends.txt; false; }
	build/dev/native/transport_bench

wheel:
	scripts/build-wheel.sh $(PYTHON) dist

build: .venv/built

.venv/tools: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
	  sys.exit("ep needs Python 3.11 or later, as in: make run PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=23.1'
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

# Its time changes only with its text, so other settings cause a build and the same ones do not.
.venv/settings: always | .venv/tools
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' >$@

# cuBLASLt is a large download, so only a machine with a GPU gets it unasked.
.venv/built: .venv/tools .venv/settings $(NATIVE)
	@echo "Compiling ep. The first time takes a few minutes."
	$(INSTALL)
	@if [ -f build/dev/missing-wheels.txt ] && nvidia-smi -L >/dev/null 2>&1; then \
	  $(BIN)/pip install --no-deps -r build/dev/missing-wheels.txt && $(INSTALL); fi
	cp build/dev/_core.pyi ep/
	@cat build/dev/backends.txt
	touch $@

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

check:
	.ci/run all

check-slow-tests: native-tests
	$(BIN)/python -m pytest -m slow

# Neither check needs a GPU. Each gets its own toolchain and treats warnings as errors.
check-cuda: .venv/tools
	scripts/check-cuda.sh

check-hip: build
	scripts/check-hip.sh
	EP_TEST_DEVICE=cpu $(BIN)/python -m pytest tests/gemm/test_triton_plans.py \
	  tests/test_vendor_rules.py -k '(compile and gfx) or (last_error and hip)'

check-install: .venv/tools
	scripts/check-install.sh

check-verbs: native-tests
	scripts/check-verbs.sh build/dev

check-sanitizers: .venv/tools
	scripts/check-sanitizers.sh $(ARGS)

check-model:
	scripts/check-model.sh

clean:
	rm -rf build dist .venv ep/_core.pyi
