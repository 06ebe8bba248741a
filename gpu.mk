# The CUDA kernels' two checks. docs/cuda.md explains them.

NVCC ?= $(firstword $(wildcard $(CUDA_HOME:%=%/bin/nvcc)) $(shell command -v nvcc))
NATIVE_SOURCES += $(shell find custom_ops/tests/cuda -name '*.cc' -o -name '*.h' -o -name '*.cuh')

# What Keras needs beyond numpy, h5py and ml_dtypes. Only optree is not pure Python.
GPU_WHEELS := keras absl-py namex optree packaging rich markdown-it-py mdurl pygments \
	typing-extensions
WHEEL_PYTHON ?= 3.12
WHEEL_MACHINE ?= x86_64

.PHONY: gpu-check gpu-check-build gpu-check-loading gpu-check-shim gpu-test gpu-wheels

# Part of `make test`. The shim needs no nvcc.
native-test: $(if $(NVCC),gpu-check,gpu-check-shim)

gpu-check: gpu-check-loading gpu-check-shim

gpu-check-build: setup
	KERAS_BACKEND=torch KERAS_OPT_KERNELS=reference $(BIN)/python -m tests.gpu.build

gpu-check-loading: gpu-check-build
	for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend KERAS_OPT_KERNELS=fused CUDA_VISIBLE_DEVICES= \
		$(BIN)/python -m pytest -p no:cacheprovider tests/gpu/loading.py || exit; done

gpu-check-shim: setup
	$(MAKE) -C custom_ops/tests/cuda PYTHON=$(abspath $(BIN))/python

# On $(PYTHON) rather than .venv, whose frameworks are built for the CPU.
gpu-test:
	$(PYTHON) -m tests.gpu.run $(WHEELS:%=--wheels=%) $(ARGS)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest=$(or $(WHEELS),build/wheels) \
		--python-version=$(WHEEL_PYTHON) --implementation=cp \
		$(foreach tag,_2_28 _2_27 _2_17 2014,--platform=manylinux$(tag)_$(WHEEL_MACHINE)) \
		$(GPU_WHEELS)
