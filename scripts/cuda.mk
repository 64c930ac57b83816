# The CUDA back end, built when nvcc can compile a kernel that links with cuBLAS.
#
# CUDA=0: leave it out     CUDA=1: fail without it     NVCC=path     CUDA_ARCHS="80 90"
# make cuda-report   compile for every supported generation, and fail on a register spill or a wrong address space
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(SANITIZE),0)
CUDA_SOURCES := $(sort $(wildcard engine/cuda/*.cu ops/*/*.cu))
CUDA_TEST_SOURCES := $(sort $(wildcard tests/cuda/*_test.cu))
CUDA_REQUIRED := $(filter 1 cuda-report,$(CUDA) $(MAKECMDGOALS))

ifneq ($(and $(NVCC),$(or $(CUDA_REQUIRED),$(if $(filter 0 clean-,$(CUDA) $(MAKECMDGOALS)-),,auto))),)
  CUDA_ROOT := $(abspath $(dir $(NVCC))..)
  CUDA_LIBRARY_FOLDER := $(dir $(firstword $(wildcard \
    $(addprefix $(CUDA_ROOT)/,$(addsuffix /libcublas.so,lib64 targets/*/lib lib lib/*)))))
  CUDA_LIBS := $(foreach folder,$(CUDA_LIBRARY_FOLDER),-L$(folder) -Wl,-rpath,$(folder)) \
               -lcublas -lcudart_static -ldl -lrt -lpthread
  NVCC_FLAGS := -ccbin $(lastword $(CXX)) -std=c++20 -O2 -I. --expt-relaxed-constexpr \
                -Xcompiler -Wall,-Wno-unknown-pragmas,-ffp-contract=off $(if $(WERROR),-Werror all-warnings)
  # The probe is kept, under the name of its compilers, so that only the first make pays for it.
  CUDA_PROBE := $(BUILD)/probe/cuda$(subst /,-,$(NVCC)-$(lastword $(CXX)))
  CUDA_FOUND := $(shell mkdir -p $(BUILD)/probe; test -x $(CUDA_PROBE) || { \
    $(NVCC) $(NVCC_FLAGS) $(NVCCFLAGS) -arch=sm_75 -c scripts/cuda_probe.cu -o $(CUDA_PROBE).o && \
    $(CXX) $(LDFLAGS) $(CUDA_PROBE).o $(CUDA_LIBS) -o $(CUDA_PROBE); } >$(BUILD)/probe/cuda.log 2>&1 && echo 1)
  ifeq ($(CUDA_FOUND),)
    $(info No CUDA: $(NVCC) failed its test, see $(BUILD)/probe/cuda.log)
  endif
endif
ifneq ($(and $(CUDA_REQUIRED),$(if $(CUDA_FOUND),,missing)),)
  $(error No working CUDA Toolkit was found: set NVCC=/path/to/nvcc)
endif

# Machine code, and PTX that later GPUs can compile. engine/cuda/discovery.cu counts on both.
code_for = $(foreach arch,$(1),-gencode arch=compute_$(arch),code=sm_$(arch) \
                               -gencode arch=compute_$(arch),code=compute_$(arch))
CUDA_SETTINGS := none
ifneq ($(and $(CUDA_FOUND),$(if $(filter 0,$(CUDA)),,enabled)),)
  # For each of this machine's GPUs, the newest generation that it runs and nvcc knows. With none, sm_80.
  ifeq ($(CUDA_ARCHS),)
    CUDA_ARCHS := $(shell for gpu in $$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
                    tr -d . | grep -Ex '75|[89][0-9]|[0-9]{3}'); do $(NVCC) --list-gpu-arch | tr -d a-z_ | \
                    awk -v gpu=$$gpu '$$1 <= gpu' | sort -n | tail -1; done | sort -un)
  endif
  CUDA_TARGETS := $(call code_for,$(or $(CUDA_ARCHS),80))
  CUDA_SETTINGS := $(NVCC) $(CXX) $(CUDA_TARGETS) $(NVCCFLAGS)
  DEVICE_OBJECTS += $(call objects,$(CUDA_SOURCES))
  LIBS += $(CUDA_LIBS)
endif

# A change of Toolkit or architecture recompiles the kernels. Turning CUDA on or off links again.
DEVICE_PROGRAMS := $(addprefix $(BUILD)/,dlm unit_tests cuda_tests smoothing_bench)
$(shell mkdir -p $(BUILD); echo '$(CUDA_SETTINGS)' | cmp -s - $(BUILD)/cuda.settings || \
  { echo '$(CUDA_SETTINGS)' > $(BUILD)/cuda.settings; rm -f $(DEVICE_PROGRAMS); })
$(BUILD)/cuda.settings: ;

NVCC_COMPILE = $(LAUNCHER) $(NVCC) $(NVCC_FLAGS) $(NVCCFLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@

$(BUILD)/obj/%.cu.o: %.cu $(BUILD)/cuda.settings
	@mkdir -p $(@D)
	@echo "  compile $<"
	@$(NVCC_COMPILE) $(CUDA_TARGETS) -lineinfo

# The tests that need a GPU. build/emulate/unit_tests runs the same ones without.
$(BUILD)/cuda_tests: private LIBS += $(CATCH_LIBS)
$(BUILD)/cuda_tests: $(call objects,tests/main.cpp $(CUDA_TEST_SOURCES)) $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) \
                     $(SIMD_OBJECTS)
	$(LINK)

# The report has objects and a program of its own, so it works beside any build, CUDA=0 included.
REPORT_ARCHS ?= 75 80 90 120
REPORT_OBJECTS := $(CUDA_SOURCES:%=$(BUILD)/obj/%.report.o)
PLANTED_REPORT := $(BUILD)/obj/scripts/cuda_planted.cu.report.o
# Uncompressed, the PTX can be read out of the objects.
REPORT_FLAGS := -Xfatbin -compress=false -Xptxas -v

$(BUILD)/report.settings: FORCE
	@echo '$(NVCC) $(CXX) $(REPORT_ARCHS) $(REPORT_FLAGS) $(NVCCFLAGS)' > $@.new; cmp -s $@.new $@ || cp $@.new $@; rm $@.new

# The device's own files hold no kernel worth the name, so one architecture does for them.
$(filter $(BUILD)/obj/engine/%,$(REPORT_OBJECTS)): private override REPORT_ARCHS := $(firstword $(REPORT_ARCHS))
$(PLANTED_REPORT): private override REPORT_ARCHS := 90
$(BUILD)/obj/%.report.o: % $(BUILD)/report.settings
	@mkdir -p $(@D)
	@echo "  compile $< (sm $(REPORT_ARCHS))"
	@$(NVCC_COMPILE) $(call code_for,$(REPORT_ARCHS)) $(REPORT_FLAGS) 2>$(@:.o=.log) || { cat $(@:.o=.log); exit 1; }

$(BUILD)/cuda-report/dlm: private LIBS += $(CUDA_LIBS)
$(BUILD)/cuda-report/dlm: $(CLI_OBJECTS) $(LIBRARY_OBJECTS) $(REPORT_OBJECTS) $(SIMD_OBJECTS)
	@mkdir -p $(@D)
	@$(LINK)

.PHONY: cuda-report
cuda-report: $(BUILD)/cuda-report/dlm $(PLANTED_REPORT)
	@python3 -m scripts.cuda_report $< $(PLANTED_REPORT) $(REPORT_OBJECTS)
