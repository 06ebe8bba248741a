# Runs the CUDA kernels' source on the CPU, through shim/. It needs g++ and no CUDA.
PYTHON ?= python3
ROOT := ../../..
BUILD := $(ROOT)/build/cuda-shim

# As on a GPU, a misaligned access is fatal, and a vector may alias its elements.
SANITIZE := -fsanitize=address,alignment,shift,signed-integer-overflow -fno-sanitize-recover=all
FLAGS := -std=c++17 -O1 -g1 -Wall -Wextra -Werror -Wno-unknown-pragmas -ffp-contract=off \
	-fno-strict-aliasing -fcf-protection=none -Ishim
HEADERS := $(wildcard ../../core/*.h ../../cuda/*.cuh *.h shim/*.h shim/cub/*/*.cuh) Makefile
KERNELS := $(patsubst ../../cuda/%.cu,$(BUILD)/%.o,$(wildcard ../../cuda/*.cu))
SHARED := $(KERNELS) $(BUILD)/program.o $(BUILD)/device.o $(BUILD)/fibers.o

vpath %.cc shim ../../core
vpath %.cu ../../cuda

.PHONY: check $(BUILD)/calls.bin
.SECONDARY:

check: $(BUILD)/replay $(BUILD)/limits $(BUILD)/calls.bin
	$(BUILD)/replay $(BUILD)/calls.bin
	$(BUILD)/limits

$(BUILD)/calls.bin: | $(BUILD)
	KERAS_BACKEND=torch KERAS_OPT_KERNELS=reference CUDA_VISIBLE_DEVICES= PYTHONPATH=$(ROOT) \
		$(PYTHON) record.py $@

$(BUILD)/replay $(BUILD)/limits: %: %.o $(SHARED)
	$(CXX) $(SANITIZE) $^ -o $@

$(BUILD)/fibers.o: SANITIZE :=

$(BUILD)/%.o: %.cc $(HEADERS) | $(BUILD)
	$(CXX) $(FLAGS) $(SANITIZE) -c $< -o $@

$(BUILD)/%.o: %.cu $(HEADERS) | $(BUILD)
	$(CXX) $(FLAGS) $(SANITIZE) -x c++ -c $< -o $@

$(BUILD):
	mkdir -p $@
