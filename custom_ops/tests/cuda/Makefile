# Builds the stand-in for NVIDIA's driver, and the core's CUDA side with the sanitizers. It needs
# g++ and no CUDA. tests/gpu/simulation.py opens the two, and has kernels compiled by the last rule.
BUILD ?= ../../../build/gpu/simulation

# As on a GPU, a misaligned access is fatal, and a vector may alias its elements.
SANITIZE := -fsanitize=address,alignment,shift,signed-integer-overflow,float-cast-overflow \
	-fno-sanitize-recover=all
FLAGS := -std=c++17 -Og -g1 -fPIC -Wall -Wextra -Werror -Wno-unknown-pragmas -ffp-contract=off \
	-fno-strict-aliasing -fcf-protection=none
HEADERS := $(wildcard ../../core/*.h ../../cuda/*.h *.h) Makefile
CORE := $(addprefix ../../core/,api.cc program.cc lookup.cc cpu_loops.cc id_check.cc) \
	$(wildcard ../../cuda/*.cc) no_cpu.cc

.PHONY: all
all: $(BUILD)/libcuda.so.1 $(BUILD)/core.so

$(BUILD)/core.so: $(CORE) $(HEADERS) | $(BUILD)
	$(CXX) $(FLAGS) $(SANITIZE) -fvisibility=hidden -shared -Wl,-Bsymbolic $(CORE) -o $@

$(BUILD)/libcuda.so.1: driver.cc device.cc $(BUILD)/fibers.o $(HEADERS)
	$(CXX) $(FLAGS) $(SANITIZE) -shared -Wl,-soname,libcuda.so.1 $(filter %.cc %.o,$^) -o $@

$(BUILD)/fibers.o: fibers.cc $(HEADERS) | $(BUILD)
	$(CXX) $(FLAGS) -O2 -fno-semantic-interposition -c $< -o $@

$(BUILD):
	mkdir -p $@

# With no unique symbols, or the loader would merge the `Formula` of one kernel with another's.
$(BUILD)/kernel-%.so: $(BUILD)/kernel-%.cc $(wildcard ../../cuda/*.cuh) $(HEADERS)
	$(CXX) $(FLAGS) $(SANITIZE) -shared -fno-gnu-unique -Wl,-Bsymbolic -include shim.h \
		-I../../cuda $< -o $@.$$$$ && mv $@.$$$$ $@
