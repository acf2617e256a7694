# make             the libraries and the program (build/bin/cattn), with CUDA if nvcc is found
# make demo        attention on this machine's GPU, or else on its CPU; needs no Python
# make test        every check that needs no GPU; installs what it needs, Python packages in .venv
# make test-gpu    the tests that need a GPU; installs nothing
# make test-gpu-portable   those again with the portable kernels: as smaller GPUs, and from the PTX
# make lint        the static checks alone
# make install     to PREFIX
#
# With PYTHON=<interpreter>, the tests use that environment and no network.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
GPU_JOBS ?= 4
CUDA ?= $(if $(CI),ON,AUTO)
ARCHITECTURES ?= 80 90 120
ACTED ?= sm_80 sm_86

# Where the build also looks for nvcc.
export PATH := $(PATH):$(or $(CUDA_HOME),$(CUDA_PATH),/usr/local/cuda)/bin

ifdef PYTHON
  python := $(shell command -v $(PYTHON) || echo $(PYTHON))
  export CATTN_OFFLINE = 1
  export HF_HUB_OFFLINE = 1
else
  python := .venv/bin/python
  environment := .venv/requirements.txt
  # pip compiles nothing, and without a cache each import of torch would compile it again.
  unexport PYTHONDONTWRITEBYTECODE
  test-gpu test-gpu-portable gpu-suite gpu-suite-from-ptx: \
    python := $(firstword $(wildcard .venv/bin/python) $(shell command -v python3))
endif

.NOTPARALLEL:
.PHONY: all demo test test-gpu test-gpu-portable gpu-suite gpu-suite-from-ptx
.PHONY: test-build lint install clean compiler test-tools

# $(call compile,OPTIONS): every option is set each time, so no target inherits another's. CMake's
# own make takes none of this one's flags.
compile = cmake -S . -B $(BUILD) --log-level=NOTICE --no-warn-unused-cli -DCATTN_CUDA=$(CUDA) \
            -DCATTN_PYTHON=OFF -DCATTN_TESTS=OFF -DCATTN_STRICT=OFF \
            '-DCATTN_CUDA_ARCHITECTURES=$(subst $() ,;,$(strip $(ARCHITECTURES)))' $(1) && \
          MAKEFLAGS=--no-print-directory cmake --build $(BUILD) -j $(JOBS)
with_python = -DCATTN_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(python))
built_python = CATTN_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD))/python $(python)
pytest = $(built_python) -m pytest tests
# $(call workers,COUNT): pytest's options for so many processes, if pytest-xdist is installed.
workers = $(shell $(python) -c 'import xdist' 2>/dev/null && echo --dist=worksteal -n $(1))
strictly = -DCATTN_STRICT=ON -DCATTN_TESTS=$(or $(cmocka),OFF)
cmocka = $(if $(CI),ON,$(shell $(CC) -E -include cmocka.h -x c /dev/null >/dev/null 2>&1 && echo ON))

all:
	$(call compile)

demo: no_gpu = $(if $(filter OFF,$(CUDA)),CUDA is OFF,$(shell PATH="$(PATH)" tools/why_no_gpu.sh))
demo: compiler
	@$(call compile,-DCATTN_CUDA=$(if $(no_gpu),OFF,ON))
	@echo; echo "$(if $(no_gpu),Running on the CPU: $(no_gpu).,Running on the GPU.)"; echo
	$(BUILD)/bin/cattn bench --causal $(if $(no_gpu),--device cpu)

test: lint
	$(if $(cmocka),ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error,\
	  @echo "SKIPPED: the C tests, since cmocka is missing")
	$(pytest) -m "not gpu" $(call workers,$(JOBS))

test-gpu:
	$(call compile,$(with_python) -DCATTN_CUDA=ON)
	$(MAKE) $(or $(GPU_SUITE),gpu-suite)

# A build for no architecture has only the PTX, and so only the portable kernels.
test-gpu-portable: export CATTN_TEST_FAMILY = sm80
test-gpu-portable:
	for acted in $(ACTED); do CATTN_CUDA_ARCH=$$acted $(MAKE) test-gpu || exit; done
	$(MAKE) test-gpu BUILD=$(BUILD)/ptx ARCHITECTURES= GPU_SUITE=gpu-suite-from-ptx

# These two build nothing.
gpu-suite: export HF_HUB_OFFLINE = 1
gpu-suite:
	$(BUILD)/bin/cattn check --device cuda
	$(pytest) -m "gpu and not alone" $(call workers,$(GPU_JOBS))
	$(pytest) -m "gpu and alone"

gpu-suite-from-ptx: export CATTN_TEST_FAMILY = sm80
gpu-suite-from-ptx: export CUDA_CACHE_PATH = $(abspath $(BUILD))/driver-cache
gpu-suite-from-ptx:
	$(built_python) tests/python/warm_kernels.py $(JOBS)
	$(MAKE) gpu-suite

lint: test-build
	@tools/lint.sh $(BUILD) $(python) $(JOBS)

test-build: $(environment)
	@command -v nvcc >/dev/null || echo "SKIPPED: compiling the CUDA kernels, since nvcc is not on PATH"
	$(call compile,$(with_python) $(strictly))

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD)

compiler:
	@tools/install_packages.sh gcc cmake

test-tools: compiler
	@tools/install_packages.sh g++ pkg-config clang-format clang-tidy libcmocka-dev qemu-user \
	  python3-venv python3-dev

# pip keeps at most one core busy, so what needs no Python is built meanwhile. If that fails, it
# fails again in test-build.
.venv/requirements.txt: pyproject.toml tools/constraints.txt | test-tools
	test -x $(python) || python3 -m venv .venv
	$(python) tools/requirements.py > $@.new
	$(python) -m pip install --quiet --no-compile -r $@.new -c tools/constraints.txt & \
	  $(call compile,$(strictly)); wait $$!
	mv $@.new $@
