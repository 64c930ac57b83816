# make emulate   build/emulate/dlm, whose --device cuda runs the kernels on the CPU. Needs no CUDA Toolkit.
# make debug OP=norm   build/debug/dlm: the same program, with ops/norm unoptimised for a debugger.
EMULATOR_FLAGS := -iquote tests/emulator/include -Itests/emulator/include -fno-strict-aliasing \
                  -Wno-unknown-pragmas

emulated = $(patsubst %,$(BUILD)/obj/%.emulated.o,$(1))
EMULATOR_OBJECTS := $(call emulated,$(sort $(wildcard tests/emulator/*.cpp)))
EMULATED_DEVICE := $(call emulated,$(filter-out engine/cuda/backend.cu,$(CUDA_SOURCES))) $(EMULATOR_OBJECTS)
EMULATED_TESTS := $(call emulated,$(CUDA_TEST_SOURCES))
PLANTED_OBJECTS := $(call emulated,$(sort $(wildcard tests/emulator/planted/*.cu)))

# The emulator checks its own accesses, so only the code under test pays for the sanitizers.
$(EMULATOR_OBJECTS): private SANITIZERS := $(if $(SANITIZE),-DDLM_EMULATOR_ASAN -fno-omit-frame-pointer)
$(EMULATOR_OBJECTS): private OPT += -O2
$(EMULATED_TESTS) $(PLANTED_OBJECTS): private OPT := -O0

$(BUILD)/obj/%.emulated.o: % $(BUILD)/settings
	@mkdir -p $(@D)
	@echo "  compile $< (emulated)"
	@$(LAUNCHER) $(CXX) $(EMULATOR_FLAGS) $(FLAGS) $(OPT) $(SANITIZERS) $(CXXFLAGS) $(EMULATED_CXXFLAGS) \
	  -MMD -MP -x c++ -c $< -o $@

$(BUILD)/emulate/dlm: $(CLI_OBJECTS)
$(BUILD)/emulate/unit_tests: $(call objects,tests/main.cpp) $(EMULATED_TESTS)
$(BUILD)/emulate/unit_tests: EMULATED_LIBS = $(CATCH_LIBS)
$(BUILD)/emulate/planted_faults: $(PLANTED_OBJECTS)
EMULATED_PROGRAMS := $(addprefix $(BUILD)/emulate/,dlm unit_tests planted_faults)

# The SIMD objects come last, as in every link.
$(EMULATED_PROGRAMS): $(LIBRARY_OBJECTS) $(EMULATED_DEVICE) $(SIMD_OBJECTS)
	@mkdir -p $(@D)
	@echo "  link $@"
	@$(CXX) -fopenmp $(SANITIZERS) $(LINK_FLAGS) $(LDFLAGS) $(filter-out $(SIMD_OBJECTS),$^) $(SIMD_OBJECTS) \
	  $(filter-out $(CUDA_LIBS),$(LIBS)) $(EMULATED_LIBS) -o $@

.PHONY: emulate debug test-emulated
emulate: $(BUILD)/emulate/dlm

ifneq ($(and $(filter debug,$(MAKECMDGOALS)),$(if $(wildcard ops/$(OP)/cpu.cpp),,unknown)),)
  $(error Give OP= one of $(patsubst ops/%/cpu.cpp,%,$(sort $(wildcard ops/*/cpu.cpp))))
endif
DEBUG_OBJECTS := $(patsubst $(BUILD)/obj/ops/$(OP)/%,$(BUILD)/debug/obj/ops/$(OP)/%, \
                   $(LIBRARY_OBJECTS) $(EMULATED_DEVICE) $(CLI_OBJECTS) $(SIMD_OBJECTS))
debug: $(filter-out $(BUILD)/debug/%,$(DEBUG_OBJECTS))
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/debug OPT="-O0 -g" CUDA=0 MPI=0 $(filter $(BUILD)/debug/%,$(DEBUG_OBJECTS))
	@echo "  link    $(BUILD)/debug/dlm"
	@$(CXX) -fopenmp $(SANITIZERS) $(LINK_FLAGS) $(LDFLAGS) $(DEBUG_OBJECTS) $(PROGRAM_LIBS) -o $(BUILD)/debug/dlm

# Best with SANITIZE=1, which also catches the faults that leave no trace in a result.
test-emulated: $(EMULATED_PROGRAMS)
	DLM_BUILD=$(BUILD) SANITIZE=$(SANITIZE) CXX_IS_CLANG=$(CXX_IS_CLANG) \
	  $(PYTHON) -m pytest -q tests/emulator/*checks.py $(PYTEST_FLAGS)
