# The GPU kernels' two checks. docs/cuda.md explains them.

NATIVE_SOURCES += $(wildcard custom_ops/tests/cuda/*.cc custom_ops/tests/cuda/*.h)
GPU_PYTEST = KERAS_OPT_KERNELS=fused $(BIN)/python -m pytest -p no:cacheprovider $(ARGS)
GPU_CHECKS := $(addprefix gpu-check-,nvrtc torch tensorflow jax xla)
GPU_PACKAGES := $(patsubst %,build/gpu/%/ready,nvrtc oldest-nvrtc xla)

# What Keras needs beyond numpy, h5py and ml_dtypes. Only optree is not pure Python.
GPU_WHEELS := keras absl-py namex optree packaging rich markdown-it-py mdurl pygments \
	typing-extensions
WHEEL_PYTHON ?= 3.12
WHEEL_MACHINE ?= x86_64

.PHONY: gpu-check $(GPU_CHECKS) gpu-simulation gpu-test gpu-wheels

gpu-check: $(GPU_CHECKS)

# NVIDIA's packages stay out of .venv, where they would change what the other tests find.
build/gpu/%/ready: tests/gpu/requirements-%.txt | setup
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target=$(@D) -r $<
	touch $@

gpu-check-nvrtc: build/gpu/nvrtc/ready build/gpu/oldest-nvrtc/ready
	KERAS_BACKEND=torch PYTHONPATH=build/gpu/nvrtc \
		$(GPU_PYTEST) tests/gpu/headers.py tests/gpu/compiling.py

gpu-check-xla: build/gpu/xla/ready gpu-simulation
	KERAS_BACKEND=jax PYTHONPATH=build/gpu/xla JAX_PLATFORMS=cpu \
		$(GPU_PYTEST) --capture=sys tests/gpu/xla.py tests/gpu/triton_ptx.py

gpu-simulation:
	$(MAKE) --no-print-directory --silent -C custom_ops/tests/cuda

# The sanitizer must be the process's first library, and it needs C++'s to see exceptions.
SANITIZER = $(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))
# Stack traces and a long quarantine would slow every allocation of Python's.
SANITIZER_OPTIONS := ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=4
SIMULATED_ON_torch := tests/test_reference_cases.py tests/gpu/simulated_kernels.py tests/gpu/lookups.py

$(BACKENDS:%=gpu-check-%): gpu-check-%: kernels gpu-simulation build/gpu/nvrtc/ready
	KERAS_BACKEND=$* PYTHONPATH=build/gpu/nvrtc LD_PRELOAD="$(SANITIZER)" $(SANITIZER_OPTIONS) \
		$(GPU_PYTEST) -p tests.gpu.simulation --capture=sys \
		$(SIMULATED_ON_$*) tests/gpu/simulated_failures.py

# On $(PYTHON) rather than .venv, whose frameworks are built for the CPU.
gpu-test:
	$(PYTHON) -m tests.gpu.run $(WHEELS:%=--wheels=%) $(ARGS)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest=$(or $(WHEELS),build/wheels) \
		--python-version=$(WHEEL_PYTHON) --implementation=cp \
		$(foreach tag,_2_28 _2_27 _2_17 2014,--platform=manylinux$(tag)_$(WHEEL_MACHINE)) \
		$(GPU_WHEELS)
