# The optional back ends. Each of CUDA, MPI and NCCL is built when a small program that calls it compiles and links.
#
# CUDA=0, MPI=0, NCCL=0: leave it out     CUDA=1, MPI=1, NCCL=1: fail without it
# NVCC=path     CUDA_ARCHS="80 90"     MPICC=path     NCCL_HOME=prefix
# make port PORT=folder   build/port/FOLDER/dlm: the program with the device that the folder's .cpp files define

## CUDA

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(SANITIZE),0)
CUDA_SOURCES := $(sort $(wildcard engine/cuda/*.cu ops/*/*.cu))
CUDA_REQUIRED := $(filter 1 cuda-report,$(CUDA) $(MAKECMDGOALS))

ifneq ($(and $(NVCC),$(or $(CUDA_REQUIRED),$(if $(filter 0 clean-,$(CUDA) $(MAKECMDGOALS)-),,auto))),)
  CUDA_ROOT := $(abspath $(dir $(NVCC))..)
  CUDA_LIBRARY_FOLDER := $(dir $(firstword $(wildcard \
    $(addprefix $(CUDA_ROOT)/,$(addsuffix /libcublas.so,lib64 targets/*/lib lib lib/*)))))
  CUDA_LIBS := $(foreach folder,$(CUDA_LIBRARY_FOLDER),-L$(folder) -Wl,-rpath,$(folder)) \
               -lcublas -lcublasLt -lcudart_static -ldl -lrt -lpthread
  NVCC_FLAGS := -ccbin $(lastword $(CXX)) -std=c++20 -O2 -I. --expt-relaxed-constexpr \
                -Xcompiler -Wall,-Wno-unknown-pragmas,-ffp-contract=off $(if $(WERROR),-Werror all-warnings)
  # The probe is kept, under the name of its compilers, so that only the first make pays for it.
  CUDA_PROBE := $(BUILD)/probe/cuda$(subst /,-,$(NVCC)-$(lastword $(CXX)))
  CUDA_FOUND := $(shell mkdir -p $(BUILD)/probe; test -x $(CUDA_PROBE) || { \
    $(NVCC) $(NVCC_FLAGS) $(NVCCFLAGS) -arch=sm_75 -c scripts/make/cuda_probe.cu -o $(CUDA_PROBE).o && \
    $(CXX) $(LDFLAGS) $(CUDA_PROBE).o $(CUDA_LIBS) -o $(CUDA_PROBE); } >$(BUILD)/probe/cuda.log 2>&1 && echo 1)
  ifeq ($(CUDA_FOUND),)
    $(info No CUDA: $(NVCC) failed its test, see $(BUILD)/probe/cuda.log)
  endif
endif
ifneq ($(and $(CUDA_REQUIRED),$(if $(CUDA_FOUND),,missing)),)
  $(error No working CUDA Toolkit was found: set NVCC=/path/to/nvcc)
endif

# Machine code, and PTX that later GPUs can compile. engine/cuda/discovery.cu counts on both, and on 90a, which
# adds Hopper's own instructions.
code_for = $(foreach arch,$(1),-gencode arch=compute_$(arch:90=90a),code=sm_$(arch:90=90a) \
                               -gencode arch=compute_$(arch),code=compute_$(arch))
CUDA_SETTINGS := none
ifneq ($(and $(CUDA_FOUND),$(if $(filter 0,$(CUDA)),,enabled)),)
  # For each of this machine's GPUs, the newest generation that it runs and nvcc knows. With none, as on a login
  # node, those of the A100 and the H100.
  ifeq ($(CUDA_ARCHS),)
    CUDA_ARCHS := $(shell for gpu in $$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
                    tr -d . | grep -Ex '75|[89][0-9]|[0-9]{3}'); do $(NVCC) --list-gpu-arch | tr -d a-z_ | \
                    awk -v gpu=$$gpu '$$1 <= gpu' | sort -n | tail -1; done | sort -un)
  endif
  CUDA_TARGETS := $(call code_for,$(or $(CUDA_ARCHS),80 90))
  CUDA_SETTINGS := $(NVCC) $(CXX) $(CUDA_TARGETS) $(NVCCFLAGS)
  DEVICE_OBJECTS += $(call objects,$(CUDA_SOURCES))
  LIBS += $(CUDA_LIBS)
endif

# A change of Toolkit or architecture recompiles the kernels. Turning CUDA on or off links again.
DEVICE_PROGRAMS := $(addprefix $(BUILD)/,dlm unit_tests cuda_tests one_step smoothing_bench tokenizer_bench emulate/dlm)
$(shell mkdir -p $(BUILD); echo '$(CUDA_SETTINGS)' | cmp -s - $(BUILD)/cuda.settings || \
  { echo '$(CUDA_SETTINGS)' > $(BUILD)/cuda.settings; rm -f $(DEVICE_PROGRAMS); })
$(BUILD)/cuda.settings: ;

NVCC_COMPILE = $(LAUNCHER) $(NVCC) $(NVCC_FLAGS) $(NVCCFLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@

$(BUILD)/obj/%.cu.o: %.cu $(BUILD)/cuda.settings
	@mkdir -p $(@D)
	@echo "  compile $<"
	@$(NVCC_COMPILE) $(CUDA_TARGETS) -lineinfo

## MPI and NCCL

# A bundle must start on a machine that has no MPI, and Open MPI does not free all that it takes.
MPI ?= $(if $(SANITIZE)$(filter clean gpu-bundle,$(MAKECMDGOALS)),0)
MPICC ?= mpicc
MPI_SOURCES := engine/ranks/mpi/mpi.cpp scripts/make/mpi_probe.cpp
NCCL_SOURCE := engine/ranks/nccl/nccl.cu

# 1 if the command $(2), which writes $$probe, succeeds. The probe is kept under a hash of the command, so that
# only the first make pays for it.
links = $(shell mkdir -p $(BUILD)/probe; probe=$(BUILD)/probe/$(1)-$$(echo '$(2)' | cksum | cut -d' ' -f1); \
          test -x $$probe || { $(2); } >$(BUILD)/probe/$(1).log 2>&1 && echo 1)

ifneq ($(MPI),0)
  comma := ,
  MPI_WORDS := $(shell $(MPICC) -show 2>/dev/null)
  MPI_FLAGS := $(patsubst -I%,-isystem %,$(filter -I%,$(MPI_WORDS))) -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX
  MPI_LIBS := $(filter -L% -l% -Wl$(comma)%,$(MPI_WORDS))
  MPI_FOUND := $(and $(MPI_WORDS),$(call links,mpi,\
                 $(CXX) $(MPI_FLAGS) scripts/make/mpi_probe.cpp $(LDFLAGS) $(MPI_LIBS) -o $$probe))
  $(if $(MPI_WORDS),$(if $(MPI_FOUND),,$(info No MPI: $(MPICC) failed its test, see $(BUILD)/probe/mpi.log)))
endif
ifneq ($(and $(filter 1,$(MPI)),$(if $(MPI_FOUND),,missing)),)
  $(error No working MPI was found: set MPICC=/path/to/mpicc)
endif
MPI_OBJECTS := $(if $(MPI_FOUND),$(call objects,engine/ranks/mpi/mpi.cpp))
$(MPI_OBJECTS): private FLAGS += $(MPI_FLAGS)
DEVICE_OBJECTS += $(MPI_OBJECTS)
LIBS += $(if $(MPI_FOUND),$(MPI_LIBS))

ifneq ($(and $(CUDA_FOUND),$(if $(filter 0,$(NCCL)),,wanted)),)
  NCCL_FLAGS := $(NCCL_HOME:%=-I%/include)
  # The program opens the library when it runs, and only the probe is linked with it.
  NCCL_LIBS := $(foreach home,$(NCCL_HOME),-L$(home)/lib -Wl,-rpath,$(home)/lib)
  NCCL_FOUND := $(call links,nccl,$(NVCC) $(NVCC_FLAGS) $(NVCCFLAGS) $(NCCL_FLAGS) -c scripts/make/nccl_probe.cu \
                  -o $$probe.o && $(CXX) $(LDFLAGS) $$probe.o $(NCCL_LIBS) -lnccl $(CUDA_LIBS) -o $$probe)
endif
ifneq ($(and $(filter 1,$(NCCL)),$(if $(NCCL_FOUND),,missing)),)
  $(error No working NCCL was found: set NCCL_HOME=/its/prefix, and see $(BUILD)/probe/nccl.log)
endif
ifneq ($(NCCL_FOUND),)
  NCCL_REPORT_OBJECT := $(BUILD)/obj/$(NCCL_SOURCE).report.o
  $(call objects,$(NCCL_SOURCE)) $(NCCL_REPORT_OBJECT): private NVCC_FLAGS += $(NCCL_FLAGS)
  CUDA_LIBS += $(NCCL_LIBS)
  ifneq ($(CUDA_TARGETS),)
    DEVICE_OBJECTS += $(call objects,$(NCCL_SOURCE))
    LIBS += $(NCCL_LIBS)
  endif
endif

# Turning either on or off links again, and another MPI compiles again.
PARALLEL_SETTINGS := $(if $(MPI_FOUND),$(MPI_WORDS)) $(and $(NCCL_FOUND),$(CUDA_TARGETS),nccl $(NCCL_LIBS))
$(shell echo '$(PARALLEL_SETTINGS)' | cmp -s - $(BUILD)/parallel.settings || { \
  echo '$(PARALLEL_SETTINGS)' > $(BUILD)/parallel.settings; \
  rm -f $(DEVICE_PROGRAMS) $(call objects,engine/ranks/mpi/mpi.cpp); })
$(BUILD)/parallel.settings: ;

## A device of your own

# The folder may hold a port.mk, to add to PORT_FLAGS, PORT_LIBS or PORT_OBJECTS.
PORT ?= examples/device
PORT_FOLDER := $(patsubst $(CURDIR)/%,%,$(abspath $(PORT)))
PORT_PROGRAM := $(BUILD)/port/$(notdir $(PORT_FOLDER))/dlm
PORT_OBJECTS := $(call objects,$(sort $(wildcard $(PORT_FOLDER)/*.cpp)))
-include $(PORT_FOLDER)/port.mk

ifneq ($(and $(filter port,$(MAKECMDGOALS)),$(if $(PORT_OBJECTS),,missing)),)
  $(error PORT=$(PORT) holds no .cpp file)
endif

$(PORT_OBJECTS): private FLAGS += $(PORT_FLAGS)
$(PORT_PROGRAM): private LIBS += $(PORT_LIBS)
$(PORT_PROGRAM): $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(PORT_OBJECTS) $(CLI_OBJECTS) $(SIMD_OBJECTS) \
                 | $(BUILD)/port/$(notdir $(PORT_FOLDER))
	$(LINK)

$(BUILD)/port/$(notdir $(PORT_FOLDER)):
	@mkdir -p $@

.PHONY: port
port: $(PORT_PROGRAM)
