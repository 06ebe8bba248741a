# Runs the core's tests twice: under AddressSanitizer and UBSan, and as it is shipped.
OUT := ../../build/native-test
SOURCES := $(wildcard ../core/*.cc ../cuda/*.cc) core_test.cc
HEADERS := $(wildcard ../core/*.h ../cuda/*.h) random_call.h
CXXFLAGS := -std=c++17 -Wall -Wextra -Werror -fno-math-errno -fno-trapping-math -ffp-contract=off
FLAGS_sanitized := -O0 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
FLAGS_optimized := -O3

.PHONY: test programs
test: programs
	$(OUT)/sanitized
	$(OUT)/optimized

programs: $(OUT)/sanitized $(OUT)/optimized

$(OUT)/%: $(SOURCES) $(HEADERS)
	mkdir -p $(OUT)
	$(CXX) $(CXXFLAGS) $(FLAGS_$*) $(SOURCES) -pthread -ldl -o $@
