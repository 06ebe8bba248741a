# Runs the core's tests twice: under AddressSanitizer and UBSan, and as it is shipped.
OUT := ../../build/native-test
SOURCES := $(wildcard ../core/*.cc ../cuda/*.cc) core_test.cc
HEADERS := $(wildcard ../core/*.h ../cuda/*.h) random_call.h
CXXFLAGS := -std=c++17 -Wall -Wextra -Werror -fno-math-errno -fno-trapping-math -ffp-contract=off
FLAGS_sanitized := -O0 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
FLAGS_optimized := -O3

.PHONY: test programs elsewhere
test: programs
	$(OUT)/sanitized
	$(OUT)/optimized

programs: $(OUT)/sanitized $(OUT)/optimized

$(OUT)/%: $(SOURCES) $(HEADERS)
	mkdir -p $(OUT)
	$(CXX) $(CXXFLAGS) $(FLAGS_$*) $(SOURCES) -pthread -ldl -o $@

# For the machines that the wheels are also built for. It needs Debian's g++-aarch64-linux-gnu,
# qemu-user and clang. The lookup joins flags with & so that its loops have no branch, and clang
# cannot vectorize every operation of the interpreters.
elsewhere:
	$(MAKE) CXX=aarch64-linux-gnu-g++ OUT=$(OUT)/aarch64 $(OUT)/aarch64/optimized
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(OUT)/aarch64/optimized
	$(MAKE) CXX=clang++ FLAGS_optimized="-O3 -Wno-bitwise-instead-of-logical -Wno-pass-failed" \
		OUT=$(OUT)/clang $(OUT)/clang/optimized
	$(OUT)/clang/optimized
