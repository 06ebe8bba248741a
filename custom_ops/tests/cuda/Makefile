# Builds the simulated GPU, the stand-in for NVIDIA's driver, and the core's CUDA side with the
# sanitizers. It needs g++ and no CUDA. tests/gpu/simulation.py opens the last two.
BUILD ?= ../../../build/gpu/simulation

SANITIZE := -fsanitize=address,alignment,shift,signed-integer-overflow,float-cast-overflow \
	-fno-sanitize-recover=all
FLAGS := -std=c++17 -Og -g1 -fPIC -Wall -Wextra -Werror -ffp-contract=off
HEADERS := $(wildcard ../../core/*.h ../../cuda/*.h *.h) Makefile
CORE := $(addprefix ../../core/,api.cc program.cc lookup.cc cpu_loops.cc id_check.cc) \
	$(wildcard ../../cuda/*.cc) no_cpu.cc

.PHONY: all
all: $(BUILD)/libmachine.so $(BUILD)/libcuda.so.1 $(BUILD)/core.so

$(BUILD)/core.so: $(CORE) $(HEADERS) | $(BUILD)
	$(CXX) $(FLAGS) $(SANITIZE) -fvisibility=hidden -shared -Wl,-Bsymbolic $(CORE) -o $@

$(BUILD)/libcuda.so.1: driver.cc device.cc $(BUILD)/libmachine.so $(HEADERS)
	$(CXX) $(FLAGS) $(SANITIZE) -shared -Wl,-soname,libcuda.so.1 $(filter %.cc,$^) \
		-L$(BUILD) -lmachine -Wl,-rpath,'$$ORIGIN' -o $@

# It asks the sanitizer about the kernels' accesses alone, and so runs at full speed.
$(BUILD)/libmachine.so: machine.cc instructions.cc machine.h Makefile | $(BUILD)
	$(CXX) $(FLAGS) -O3 -march=native -frounding-math -fno-math-errno -fno-semantic-interposition \
		-Wno-unused -Wno-unused-parameter -shared $(filter %.cc,$^) -o $@

$(BUILD):
	mkdir -p $@
