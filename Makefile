# make             the libraries and the program (build/bin/cattn), with CUDA if nvcc is found
# make demo        attention on this machine's GPU, or else on its CPU; needs no Python
# make ggml GGML=<source of llama.cpp or whisper.cpp>   their back end, build/libggml-cattn.so
# make test        every check that needs no GPU; installs what it needs, Python packages in .venv
# make test-newest its last part: the integrations on the newest PyTorch, which is in .venv-newest
# make test-gpu    the tests that need a GPU; installs nothing
# make test-gpu-portable   those again with the portable kernels: as smaller GPUs, and from the PTX
# make test-gpu-stress     20,000 random problems, and 100,000 launches at once
# make test-gpu-sanitizer  every kernel under compute-sanitizer; test-gpu-races is its last part
# make test-sanitizers     far more under the CPU's sanitizers than make test runs
# make fuzz        new random calls and command lines, right and wrong, under the sanitizers
# make test-faults plants faults in a copy of the code, and expects the tests to find each
# make test-ports  the builds with clang and for macOS, and more tests on emulated Arm
# make test-ggml   builds llama.cpp and whisper.cpp, and runs them with the back end
# make test-models every model type of transformers, in both environments; it resumes
# make test-serve  `transformers serve` on cattn
# make test-vllm   downloads vLLM, and runs small models in it with the back end, on the CPU
# make test-install   every way to install, in clean environments; downloads several gigabytes
# make lint        the static checks alone
# make install     to PREFIX
#
# With PYTHON=<interpreter>, the tests use that environment and no network. Those on the newest
# PyTorch then run only with NEWEST_PYTHON=<interpreter>.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# So many processes share an H100's memory and take two minutes. A smaller GPU needs fewer.
GPU_JOBS ?= $(shell echo $$(( $(JOBS) < 14 ? $(JOBS) : 14 )))
CUDA ?= $(if $(CI),ON,AUTO)
# For one architecture, `make test` still compiles every kernel, in half the time.
ARCHITECTURES ?= $(if $(filter test lint,$(MAKECMDGOALS)),90,80 90 120)
ACTED ?= sm_80 sm_86
PYTHONS ?= python3.10 python3.13
VLLMS ?= 0.26.0 0.36.0
FUZZ_FROM ?= $(shell date +%s)000
FUZZ_ROUNDS ?= 20000

# Where the build also looks for nvcc.
export PATH := $(PATH):$(or $(CUDA_HOME),$(CUDA_PATH),/usr/local/cuda)/bin

ifdef PYTHON
  python := $(shell command -v $(PYTHON) || echo $(PYTHON))
  export CATTN_OFFLINE = 1
  export HF_HUB_OFFLINE = 1
else
  python := .venv/bin/python
  environment := .venv/requirements.txt
  ifndef NEWEST_PYTHON
    NEWEST_PYTHON := .venv-newest/bin/python
    newest_environment := .venv-newest/requirements.txt
  endif
  # pip compiles nothing, and without a cache each import of torch would compile it again.
  unexport PYTHONDONTWRITEBYTECODE
  test-gpu test-gpu-portable test-gpu-stress test-gpu-sanitizer test-gpu-races gpu-suite \
  gpu-suite-from-ptx: \
    python := $(firstword $(wildcard .venv/bin/python) $(shell command -v python3))
endif

# Targets share the build folder, so they take turns, unless they are named in a call of `together`.
ifndef TOGETHER
.NOTPARALLEL:
endif
together = $(MAKE) --no-print-directory --jobs --keep-going --output-sync=target TOGETHER=1 \
             ARCHITECTURES='$(ARCHITECTURES)'

.PHONY: all demo test test-gpu test-gpu-portable gpu-suite gpu-suite-from-ptx
.PHONY: test-ports test-build lint install clean compiler test-tools python-packages early-build
.PHONY: python-tests c-tests static-checks test-install sanitizers test-sanitizers fuzz test-faults
.PHONY: test-models test-serve
.PHONY: ggml test-ggml test-vllm
.PHONY: test-gpu-stress test-gpu-sanitizer test-gpu-races test-newest newest-tests

# $(call compile,OPTIONS): every option is set each time, so no target inherits another's. CMake's
# own make takes none of this one's flags.
compile = cmake -S . -B $(BUILD) --log-level=NOTICE --no-warn-unused-cli -DCATTN_CUDA=$(CUDA) \
            -DCATTN_PYTHON=OFF -DCATTN_TESTS=OFF -DCATTN_STRICT=OFF -DCATTN_RACECHECK=OFF \
            -DCATTN_GGML= \
            '-DCATTN_CUDA_ARCHITECTURES=$(subst $() ,;,$(strip $(ARCHITECTURES)))' $(1) && \
          MAKEFLAGS=--no-print-directory cmake --build $(BUILD) -j $(JOBS)
with_python = -DCATTN_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(python))
built = MAKEFLAGS= CATTN_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD))/python
built_python = $(built) $(python)
pytest = $(built_python) -m pytest tests
# $(call workers,COUNT): pytest's options for so many processes, if pytest-xdist is installed.
workers = $(shell $(python) -c 'import xdist' 2>/dev/null && echo --dist=worksteal -n $(1))
pip_install = $(python) -m pip install --quiet --no-compile -c tools/constraints.txt
# $(call make_environment,FOLDER,CONSTRAINTS,EXTRAS) leaves the list of its packages in the folder.
# uv unpacks PyTorch in a fraction of pip's time, but only pip reads pip's settings for a mirror.
define make_environment
test -x $(1)/bin/python || python3 -m venv $(1)
$(1)/bin/python tools/requirements.py $(3) > $(1)/requirements.txt.new
$(pip_install) uv && \
  $(python) -m uv pip install --quiet -p $(1)/bin/python -r $(1)/requirements.txt.new -c $(2) || \
  $(1)/bin/python -m pip install --quiet --no-compile -r $(1)/requirements.txt.new -c $(2)
endef
# Words in the names of the files and tests that depend on PyTorch's or transformers' version.
integrations = transformers or diffusers or routing or sdpa or compat or compil or export or checkpoint
stress = $(built_python) -m pytest tests/python/stress.py
sanitize = tools/sanitize.sh $(BUILD) $(python) $(JOBS)
sanitize_gpu = tools/sanitize_gpu.sh $(BUILD) $(python) $(GPU_JOBS)
strictly = -DCATTN_STRICT=ON -DCATTN_TESTS=$(or $(cmocka),OFF)
cmocka = $(if $(CI),ON,$(shell $(CC) -E -include cmocka.h -x c /dev/null >/dev/null 2>&1 && echo ON))

all:
	$(call compile)

demo: no_gpu = $(if $(filter OFF,$(CUDA)),CUDA is OFF,$(shell PATH="$(PATH)" tools/why_no_gpu.sh))
demo: compiler
	@$(call compile,-DCATTN_CUDA=$(if $(no_gpu),OFF,ON))
	@echo; echo "$(if $(no_gpu),Running on the CPU: $(no_gpu).,Running on the GPU.)"; echo
	$(BUILD)/bin/cattn bench --causal $(if $(no_gpu),--device cpu)

ggml:
	$(if $(GGML),,$(error Say where the source is: make ggml GGML=<llama.cpp, whisper.cpp or ggml>))
	$(call compile,-DCATTN_CUDA=OFF -DCATTN_GGML="$$(cd $(GGML) && pwd || echo $(GGML))") -t ggml-cattn

test: test-build
	+@$(together) python-tests c-tests static-checks sanitizers newest-tests

test-newest: test-build newest-tests

# These five leave the build as it is. The + lets the first print as it goes. The others yield to
# it, and use the time in which it leaves a core idle.
python-tests:
	+$(pytest) -m "not gpu" $(call workers,$(JOBS))

newest-tests: $(newest_environment)
	$(if $(NEWEST_PYTHON),$(built) nice $(NEWEST_PYTHON) -m pytest tests/python \
	    -m "not gpu" -k "$(integrations)",\
	  @echo "SKIPPED: the tests on the newest PyTorch, since NEWEST_PYTHON is not set")

c-tests:
	$(if $(cmocka),nice ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error,\
	  @echo "SKIPPED: the C tests, since cmocka is missing")

static-checks:
	@nice tools/lint.sh $(BUILD) $(python) $(JOBS)

sanitizers:
	$(if $(cmocka),@nice $(sanitize) quick,@echo "SKIPPED: the sanitizers, since cmocka is missing")

test-sanitizers: $(environment) test-tools
	$(sanitize) full

fuzz: $(environment) test-tools
	$(sanitize) fuzz $(FUZZ_FROM) $(FUZZ_ROUNDS)

test-faults: test-tools
	python3 tests/faults/plant.py $(BUILD)/faults $(JOBS) $(FAULTS)

test-gpu:
	$(call compile,$(with_python) -DCATTN_CUDA=ON)
	$(MAKE) $(or $(GPU_SUITE),gpu-suite)

# A build for no architecture has only the PTX, and so only the portable kernels.
test-gpu-portable: export CATTN_TEST_FAMILY = sm80
test-gpu-portable:
	for acted in $(ACTED); do CATTN_CUDA_ARCH=$$acted $(MAKE) test-gpu || exit; done
	$(MAKE) test-gpu BUILD=$(BUILD)/ptx ARCHITECTURES= GPU_SUITE=gpu-suite-from-ptx

test-gpu-stress:
	$(call compile,$(with_python) -DCATTN_CUDA=ON)
	$(BUILD)/bin/cattn check --device cuda --case one-token
	$(stress) -m "gpu and not alone" $(call workers,$(GPU_JOBS)); problems=$$?; \
	  $(stress) -m "gpu and alone" && exit $$problems

test-gpu-sanitizer:
	$(call compile,$(with_python) -DCATTN_CUDA=ON)
	$(sanitize_gpu) memcheck; memory=$$?; $(sanitize_gpu) synccheck; barriers=$$?; \
	  $(MAKE) test-gpu-races && exit $$((memory | barriers))

test-gpu-races: override BUILD := $(BUILD)/racecheck
test-gpu-races:
	$(call compile,$(with_python) -DCATTN_CUDA=ON -DCATTN_RACECHECK=ON)
	$(sanitize_gpu) racecheck

# These two build nothing.
gpu-suite: export HF_HUB_OFFLINE = 1
gpu-suite:
	$(BUILD)/bin/cattn check --device cuda
	$(pytest) -m "gpu and not alone" $(call workers,$(GPU_JOBS))
	$(pytest) -m "gpu and alone"

gpu-suite-from-ptx: export CATTN_TEST_FAMILY = sm80
gpu-suite-from-ptx: export CUDA_CACHE_PATH = $(abspath $(BUILD))/driver-cache
gpu-suite-from-ptx:
	$(built_python) tests/python/visit_kernels.py $(JOBS)
	$(MAKE) gpu-suite

test-ports: $(environment) test-tools
	@tools/install_packages.sh clang
	$(if $(PYTHON),,$(pip_install) ziglang)
	$(python) -m pytest tests/cross/test_arm.py tests/cross/ports.py

test-ggml: $(environment)
	$(if $(PYTHON),,$(pip_install) sentencepiece)
	$(call compile,-DCATTN_CUDA=OFF)
	CATTN_TEST_GGML_VERSIONS="1.0 0.25 0.13" $(built_python) -m pytest -rP \
	  tests/ggml/test_ggml_backend.py tests/ggml/engines.py

test-models: export HF_HUB_OFFLINE = 1
test-models: test-build $(newest_environment)
	status=0; for python in $(python) $(NEWEST_PYTHON); do \
	  $(built) $$python tests/python/every_model.py $(BUILD) $(MODELS) || status=1; \
	done; exit $$status

test-serve: test-build
	$(if $(PYTHON),,$(pip_install) 'transformers[serving]')
	$(built_python) -m pytest tests/python/served.py

test-vllm: folder = $(abspath $(BUILD))/vllm
test-vllm: $(environment)
	$(call compile,$(with_python) -DCATTN_CUDA=OFF)
	$(python) tests/in_vllm/install.py $(folder) $(VLLMS)
	for version in $(VLLMS); do $(built):$(folder)/$$version:$(folder)/packages $(python) -m pytest \
	  $(addprefix tests/in_vllm/,interface.py serve.py server.py) || exit; done

test-install: $(environment)
	$(pip_install) uv
	CATTN_TEST_PYTHONS="$(PYTHONS)" $(python) -m pytest -rP tests/package/matrix.py

lint: test-build static-checks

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
	  gcc-aarch64-linux-gnu libc6-dev-arm64-cross python3-dev util-linux

# Installing leaves cores idle, so what needs only the compilers is built meanwhile.
.venv/requirements.txt: pyproject.toml tools/constraints.txt
	@tools/install_packages.sh gcc g++ cmake python3-venv
	+@$(together) test-tools python-packages early-build
	mv $@.new $@

early-build:
	+$(call compile,-DCATTN_STRICT=ON)

python-packages:
	$(call make_environment,.venv,tools/constraints.txt,test bench lint)

.venv-newest/requirements.txt: tools/constraints-newest.txt $(environment)
	$(call make_environment,.venv-newest,$<,test)
	mv $@.new $@
