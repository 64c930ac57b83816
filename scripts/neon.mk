# The engine's and the ops' tests for AArch64, on any machine. They need no library but Catch2's one header.
.PHONY: test-neon

NEON_CXX ?= aarch64-linux-gnu-g++
NEON_RUNNER ?= qemu-aarch64
test-neon:
	$(MAKE) $(BUILD)/neon/op_tests BUILD=$(BUILD)/neon CXX=$(NEON_CXX) CUDA=0 MPI=0 DEPS= LDFLAGS=-static SIMD_LEVELS="portable neon"
	$(NEON_RUNNER) $(BUILD)/neon/op_tests

$(BUILD)/op_tests: LIBS := $(CATCH_LIBS)
$(BUILD)/op_tests: $(filter $(BUILD)/obj/engine/% $(BUILD)/obj/ops/%,$(LIBRARY_OBJECTS)) \
                   $(filter-out $(foreach folder,data models sample eval train,$(BUILD)/obj/tests/$(folder)/%),$(TEST_OBJECTS)) \
                   $(SIMD_OBJECTS)
	$(LINK)
