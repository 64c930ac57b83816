# make cuda-counts   each CUDA kernel's occupancy, tensor-core instructions, coalescing and bank conflicts. Needs g++.
#
# The kernels are built for the emulator once more, with a call before each load and store.
COUNTING_FLAGS := -DDLM_COUNT_ACCESSES -g1 -fsanitize=kernel-address --param asan-stack=0 --param asan-globals=0 \
                  --param asan-instrumentation-with-call-threshold=0 -fno-thread-jumps -fno-optimize-sibling-calls
COUNTED_SOURCES := $(filter-out engine/cuda/backend.cu,$(CUDA_SOURCES)) tests/emulator/counts/known_patterns.cu

$(BUILD)/obj/%.counted.o: % $(BUILD)/settings
	@mkdir -p $(@D)
	@echo "  compile $< (counted)"
	@$(LAUNCHER) $(CXX) $(EMULATOR_FLAGS) $(FLAGS) -O2 $(COUNTING_FLAGS) -MMD -MP -x c++ -c $< -o $@

# The counted objects come first, so that theirs are the inline functions that are kept. Fixed addresses let the
# script find a site's line.
$(BUILD)/cuda-counts/dlm: private LIBS := $(PROGRAM_LIBS) -no-pie
$(BUILD)/cuda-counts/dlm: $(COUNTED_SOURCES:%=$(BUILD)/obj/%.counted.o) $(LIBRARY_OBJECTS) $(EMULATOR_OBJECTS) \
                          $(call emulated,tests/emulator/counts/watcher.cpp) $(CLI_OBJECTS) $(SIMD_OBJECTS)
	@mkdir -p $(@D)
	@$(LINK)

.PHONY: cuda-counts
cuda-counts: $(BUILD)/cuda-counts/dlm $(if $(CUDA_FOUND),$(REPORT_OBJECTS))
	@python3 -m scripts.cuda_counts $^
