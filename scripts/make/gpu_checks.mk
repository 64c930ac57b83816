# Checking the CUDA code, with or without a GPU.
#
# make emulate         build/emulate/dlm, whose --device cuda runs the kernels on the CPU. Needs no CUDA Toolkit
# make test-emulated   the tests on the emulator, among them a rehearsal of gpu-check
# make debug OP=norm   build/debug/dlm: the emulated program, with ops/norm unoptimised for a debugger
# make cuda-report     compile for every supported generation, and fail on a register spill or a wrong address space
# make cuda-counts     each kernel's occupancy, tensor-core instructions, coalescing and bank conflicts. Needs g++
# make gpu-check       on a machine with a GPU: every check and benchmark, into build/gpu-report.md
# make gpu-bundle      the same as one folder, for a GPU machine that cannot build it (set CUDA_ARCHS)
CUDA_TEST_SOURCES := $(sort $(wildcard tests/cuda/*_test.cu))

## The emulator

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

# The emulator has a stand-in for NCCL.
$(BUILD)/emulate/dlm: $(CLI_OBJECTS) $(call emulated,$(NCCL_SOURCE)) $(MPI_OBJECTS)
$(BUILD)/emulate/unit_tests: $(call objects,tests/main.cpp) $(EMULATED_TESTS) $(call emulated,$(NCCL_SOURCE))
$(BUILD)/emulate/unit_tests: EMULATED_LIBS = $(CATCH_LIBS)
$(BUILD)/emulate/planted_faults: $(PLANTED_OBJECTS)
$(BUILD)/emulate/one_step: $(call objects,tests/cuda/one_step.cpp)
$(BUILD)/emulate/tiny_diffusion: $(call objects,examples/tiny_diffusion.cpp)
$(call objects,examples/tiny_diffusion.cpp): private FLAGS += -Iinclude
EMULATED_PROGRAMS := $(addprefix $(BUILD)/emulate/,dlm unit_tests planted_faults one_step tiny_diffusion)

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
test-emulated: $(EMULATED_PROGRAMS) python
	DLM_BUILD=$(BUILD) SANITIZE=$(SANITIZE) CXX_IS_CLANG=$(CXX_IS_CLANG) \
	  $(PYTHON) -m pytest -q tests/emulator/*checks.py $(PYTEST_FLAGS)

## nvcc's report

# The report has objects and a program of its own, so it works beside any build, CUDA=0 included.
REPORT_ARCHS ?= 75 80 89 90 100 120
REPORT_OBJECTS := $(CUDA_SOURCES:%=$(BUILD)/obj/%.report.o)
PLANTED_REPORT := $(BUILD)/obj/scripts/gpu/cuda_planted.cu.report.o
# Uncompressed, the PTX can be read out of the objects.
REPORT_FLAGS := -Xfatbin -compress=false -Xptxas -v

$(BUILD)/report.settings: FORCE
	@echo '$(NVCC) $(CXX) $(REPORT_ARCHS) $(REPORT_FLAGS) $(NVCCFLAGS)' > $@.new; cmp -s $@.new $@ || cp $@.new $@; rm $@.new

# The device's own files hold no kernel worth the name, so one architecture does for them.
$(filter $(BUILD)/obj/engine/%,$(REPORT_OBJECTS) $(NCCL_REPORT_OBJECT)): private override REPORT_ARCHS := $(firstword $(REPORT_ARCHS))
$(PLANTED_REPORT): private override REPORT_ARCHS := 90
$(BUILD)/obj/%.report.o: % $(BUILD)/report.settings
	@mkdir -p $(@D)
	@echo "  compile $< (sm $(REPORT_ARCHS))"
	@$(NVCC_COMPILE) $(call code_for,$(REPORT_ARCHS)) $(REPORT_FLAGS) 2>$(@:.o=.log) || { cat $(@:.o=.log); exit 1; }

$(BUILD)/cuda-report/dlm: private LIBS += $(CUDA_LIBS)
$(BUILD)/cuda-report/dlm: $(CLI_OBJECTS) $(LIBRARY_OBJECTS) $(REPORT_OBJECTS) $(SIMD_OBJECTS) $(NCCL_REPORT_OBJECT)
	@mkdir -p $(@D)
	@$(LINK)

.PHONY: cuda-report
cuda-report: $(BUILD)/cuda-report/dlm $(PLANTED_REPORT)
	@python3 -m scripts.gpu.cuda_report $< $(PLANTED_REPORT) $(REPORT_OBJECTS)

## Counts of accesses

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
	@python3 -m scripts.gpu.cuda_counts $^

## On a GPU

# The tests that need a GPU. build/emulate/unit_tests runs the same ones without.
$(BUILD)/cuda_tests: private LIBS += $(CATCH_LIBS)
$(BUILD)/cuda_tests: $(call objects,tests/main.cpp $(CUDA_TEST_SOURCES)) $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) \
                     $(SIMD_OBJECTS)
	$(LINK)

$(BUILD)/one_step: $(call objects,tests/cuda/one_step.cpp) $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

# STAGES="ops step" runs only those. With EMULATED=1 either one is rehearsed on the emulator.
CHECKED_PROGRAMS := $(addprefix $(BUILD)/,$(if $(EMULATED),emulate/dlm emulate/unit_tests emulate/one_step,dlm cuda_tests one_step))
EXPECTED := $(BUILD)/gpu-expected$(if $(EMULATED),-emulated)
BUNDLE := $(BUILD)/gpu-bundle
# Every Linux has the first of these, and every CUDA machine has cuBLAS, which is far too large to carry.
NOT_BUNDLED := lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cublas|cublasLt|cudart)\.so|ld-linux

ifneq ($(and $(filter gpu-check gpu-bundle,$(MAKECMDGOALS)),$(if $(EMULATED)$(CUDA_TARGETS),,missing)),)
  $(error This build has no CUDA. EMULATED=1 rehearses the check without it)
endif

# It downloads nothing, so it takes this machine's Python, with PyTorch if that has it.
GPU_CHECK = $(if $(VENV),python3,$(PYTHON)) scripts/gpu_check.py --programs $(CHECKED_PROGRAMS) --expected $(EXPECTED)

# The CPU's results are kept until the programs change.
$(EXPECTED)/made: $(CHECKED_PROGRAMS)
	@rm -rf $(@D) && mkdir -p $(@D) && touch $@

.PHONY: gpu-check gpu-bundle
gpu-check: $(EXPECTED)/made
	$(GPU_CHECK) --out $(BUILD)/gpu-report.md $(STAGES)

# The three programs are mostly the same, which a large dictionary finds.
gpu-bundle: $(EXPECTED)/made
	$(GPU_CHECK) --out $(BUILD)/gpu-report.md --prepare
	rm -rf $(BUNDLE) && mkdir -p $(BUNDLE)/programs/lib
	strip $(word 1,$(CHECKED_PROGRAMS)) -o $(BUNDLE)/programs/dlm
	strip $(word 2,$(CHECKED_PROGRAMS)) -o $(BUNDLE)/programs/cuda_tests
	strip $(word 3,$(CHECKED_PROGRAMS)) -o $(BUNDLE)/programs/one_step
	@cp -L $$(ldd $(CHECKED_PROGRAMS) | awk '$$2 == "=>" { print $$3 }' | grep -Ev '$(NOT_BUNDLED)' | sort -u) \
	  $(BUNDLE)/programs/lib
	@cd $(BUNDLE)/programs && tar -cf ../programs.tar * && cd .. && rm -r programs
	xz --lzma2=preset=3,dict=64MiB $(BUNDLE)/programs.tar
	@cp -r $(EXPECTED) $(BUNDLE)/expected
	@cp --parents scripts/gpu_check.py scripts/gpu/gpu_*.py bench/*.py tests/twin/*.py $(BUNDLE)
	@echo "$$(du -sh $(BUNDLE)): copy it over, and there run python3 gpu-bundle/scripts/gpu_check.py"
