# MPI and NCCL, each built when a program that calls it compiles and links.
#
# MPI=0, NCCL=0: leave it out     MPI=1, NCCL=1: fail without it     MPICC=path     NCCL_HOME=prefix
# A bundle must start on a machine that has neither, and Open MPI does not free all that it takes.
MPI ?= $(if $(SANITIZE)$(filter clean gpu-bundle,$(MAKECMDGOALS)),0)
NCCL ?= $(if $(filter gpu-bundle,$(MAKECMDGOALS)),0)
MPICC ?= mpicc
MPI_SOURCES := engine/ranks/mpi/mpi.cpp scripts/mpi_probe.cpp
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
                 $(CXX) $(MPI_FLAGS) scripts/mpi_probe.cpp $(LDFLAGS) $(MPI_LIBS) -o $$probe))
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
  NCCL_LIBS := $(foreach home,$(NCCL_HOME),-L$(home)/lib -Wl,-rpath,$(home)/lib) -lnccl
  NCCL_FOUND := $(call links,nccl,$(NVCC) $(NVCC_FLAGS) $(NVCCFLAGS) $(NCCL_FLAGS) -c scripts/nccl_probe.cu \
                  -o $$probe.o && $(CXX) $(LDFLAGS) $$probe.o $(NCCL_LIBS) $(CUDA_LIBS) -o $$probe)
endif
ifneq ($(and $(filter 1,$(NCCL)),$(if $(NCCL_FOUND),,missing)),)
  $(error No working NCCL was found: set NCCL_HOME=/its/prefix, and see $(BUILD)/probe/nccl.log)
endif
ifneq ($(NCCL_FOUND),)
  NCCL_REPORT_OBJECT := $(BUILD)/obj/$(NCCL_SOURCE).report.o
  $(call objects,$(NCCL_SOURCE)) $(NCCL_REPORT_OBJECT): private NVCC_FLAGS += $(NCCL_FLAGS)
  $(NCCL_REPORT_OBJECT): private override REPORT_ARCHS := $(firstword $(REPORT_ARCHS))
  $(BUILD)/cuda-report/dlm: $(NCCL_REPORT_OBJECT)
  CUDA_LIBS += $(NCCL_LIBS)
  ifneq ($(CUDA_TARGETS),)
    DEVICE_OBJECTS += $(call objects,$(NCCL_SOURCE))
    LIBS += $(NCCL_LIBS)
  endif
endif

# The emulator has a stand-in for NCCL.
$(BUILD)/emulate/dlm: $(call emulated,$(NCCL_SOURCE)) $(MPI_OBJECTS)

# Turning either on or off links again, and another MPI compiles again.
PARALLEL_SETTINGS := $(if $(MPI_FOUND),$(MPI_WORDS)) $(and $(NCCL_FOUND),$(CUDA_TARGETS),$(NCCL_LIBS))
$(shell echo '$(PARALLEL_SETTINGS)' | cmp -s - $(BUILD)/parallel.settings || { \
  echo '$(PARALLEL_SETTINGS)' > $(BUILD)/parallel.settings; \
  rm -f $(DEVICE_PROGRAMS) $(EMULATED_PROGRAMS) $(call objects,engine/ranks/mpi/mpi.cpp); })
