# make [all]   build/dlm and libdlm.a    make demo      train on the built-in task, show solved problems
# make test    C++ and Python tests      make lint      clang-format, clang-tidy, ruff, mypy
# make bench   time us beside PyTorch    make install   into PREFIX; docs/building.md has the other targets
#
# CXX=clang++   BUILD=dir   WERROR=1   SANITIZE=1   DEPS=prefix (libraries outside the system's)
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SUFFIXES:

VERSION := 0.1.0
BUILD ?= build
DEPS ?= $(CONDA_PREFIX)
OPT ?= $(if $(SANITIZE),-O1 -g1,-O2)
CXX_IS_CLANG := $(findstring clang,$(shell $(CXX) --version))

# No implicit fused multiply-add: a kernel's bits follow from its source, not from the optimiser.
FLAGS := -std=c++20 -I. -I$(BUILD)/generated -fopenmp -ffp-contract=off -fno-math-errno \
         -Wall -Wextra -Wshadow -Wno-missing-field-initializers $(if $(CXX_IS_CLANG),-Wno-pass-failed) \
         $(if $(WERROR),-Werror)
PROGRAM_LIBS := -lfmt -larchive -lz -licui18n -licuuc -lpcre2-8
LIBS := $(PROGRAM_LIBS)
ifneq ($(DEPS),)
  FLAGS += -isystem $(DEPS)/include
  LINK_FLAGS += -L$(DEPS)/lib -Wl,-rpath,$(DEPS)/lib
endif
ifneq ($(SANITIZE),)
  SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
endif
COMPILE = $(LAUNCHER) $(CXX) $(FLAGS) $(OPT) $(SANITIZERS) $(CXXFLAGS) -MMD -MP -c $< -o $@
LINK = @echo "  link    $@"; $(CXX) -fopenmp $(SANITIZERS) $(LINK_FLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

# Each ops/*/cpu*.cpp is compiled once for every SIMD level, and the program picks one when it starts.
# Levels are listed and linked from the lowest up: the linker keeps the first copy of an inline
# function, so code shared between levels never holds an instruction that one of its callers lacks.
MACHINE := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
SIMD_LEVELS := portable $(if $(filter x86_64,$(MACHINE)),avx2 avx512 avx512_bf16) \
                        $(if $(filter aarch64 arm64,$(MACHINE)),neon)
# GCC must be told to lift the tests of a row's type out of a kernel's loops.
KERNEL_FLAGS := $(if $(CXX_IS_CLANG)$(SANITIZE),,-funswitch-loops --param=max-unswitch-insns=100)
SIMD_FLAGS_portable := -DDLM_SIMD_PORTABLE
SIMD_FLAGS_avx2 := -mavx2 -mfma
SIMD_FLAGS_avx512 := $(SIMD_FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl
SIMD_FLAGS_avx512_bf16 := $(SIMD_FLAGS_avx512) -mavx512bf16

SIMD_SOURCES := $(sort $(wildcard ops/*/cpu*.cpp))
LIBRARY_SOURCES := $(filter-out $(SIMD_SOURCES), $(sort $(wildcard engine/*.cpp engine/*/*.cpp ops/*/*.cpp \
                     data/*.cpp data/*/*.cpp models/*.cpp models/*/*.cpp sample/*.cpp eval/*.cpp train/*.cpp)))
CLI_SOURCES := $(sort $(wildcard cli/*.cpp))
TEST_SOURCES ?= $(sort $(wildcard $(foreach folder,engine ops data models sample eval train,tests/$(folder)/*_test.cpp)))

objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))
SIMD_OBJECTS := $(foreach level,$(SIMD_LEVELS),$(SIMD_SOURCES:%=$(BUILD)/obj/%.$(level).o))
LIBRARY_OBJECTS := $(call objects,$(LIBRARY_SOURCES))
CLI_OBJECTS := $(call objects,$(CLI_SOURCES))
TEST_OBJECTS := $(call objects,tests/main.cpp $(TEST_SOURCES))
DEVICE_OBJECTS :=
CATCH_LIBS = $(shell printf '\043include <catch2/catch_session.hpp>\n' | \
               $(CXX) $(FLAGS) -x c++ -E - >/dev/null 2>&1 && echo -lCatch2)

include $(sort $(wildcard scripts/*.mk))

.PHONY: all clean FORCE
all: $(BUILD)/dlm $(BUILD)/libdlm.a

$(BUILD)/dlm: $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(CLI_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

# The engine and the ops, joined into one object. From an archive of many, a linker would drop the kernels and
# devices, which register themselves and which nothing names, and would not keep the SIMD levels in order.
$(BUILD)/libdlm.a: $(filter $(BUILD)/obj/engine/% $(BUILD)/obj/ops/%,$(LIBRARY_OBJECTS)) $(DEVICE_OBJECTS) \
                   $(SIMD_OBJECTS) $(BUILD)/cuda.settings $(BUILD)/parallel.settings
	@echo "  link    $@"
	@$(CXX) -r -nostdlib $(filter %.o,$^) -o $(BUILD)/obj/libdlm.o
	@rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/libdlm.o
$(BUILD)/parallel.settings: ;

$(BUILD)/unit_tests: LIBS += $(CATCH_LIBS)
$(BUILD)/unit_tests: $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(TEST_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

# Flag parsing and test bodies are never hot, and their libraries are slow to optimise. They are linked
# after the library, whose optimised copies of inline functions then win.
$(CLI_OBJECTS) $(TEST_OBJECTS): private OPT := -O0

$(BUILD)/obj/%.cpp.o: %.cpp $(BUILD)/settings
	@mkdir -p $(@D)
	@echo "  compile $<"
	@$(COMPILE)

define simd_rule
$(BUILD)/obj/%.cpp.$(1).o: %.cpp $(BUILD)/settings
	@mkdir -p $$(@D)
	@echo "  compile $$< ($(1))"
	@$$(COMPILE) $(KERNEL_FLAGS) $(SIMD_FLAGS_$(1))
endef
$(foreach level,$(SIMD_LEVELS),$(eval $(call simd_rule,$(level))))

# Rewritten only when the compiler or its flags change, which then rebuilds everything.
SETTINGS := $(CXX) $(filter-out -Werror,$(FLAGS)) $(OPT) $(SANITIZERS) $(CXXFLAGS)
$(BUILD)/settings: FORCE
	@mkdir -p $(@D)
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' > $@

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
