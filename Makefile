# make [all]   build/dlm and libdlm.a    make demo      train on the built-in task, show solved problems
# make test    C++ and Python tests      make lint      clang-format, clang-tidy, ruff, mypy
# make bench   time us beside PyTorch    make install   into PREFIX; docs/building.md has the other targets
#
# CXX=clang++   BUILD=dir   WERROR=1   SANITIZE=1   DEPS=prefix (libraries outside the system's)
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SUFFIXES:

VERSION := 0.3.0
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
COMPILE = $(LAUNCHER) $(CXX) $(FLAGS) $(OPT) $(SANITIZERS) $(CXXFLAGS) $(PRECOMPILED) -MMD -MP -c $< -o $@
LINK = @echo "  link    $@"; $(CXX) -fopenmp $(SANITIZERS) $(LINK_FLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

# Each ops/*/cpu*.cpp is compiled once for every SIMD level, and the program picks one when it starts.
# Levels are listed and linked from the lowest up: the linker keeps the first copy of an inline
# function, so code shared between levels never holds an instruction that one of its callers lacks.
MACHINE := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
SIMD_LEVELS := portable $(if $(filter x86_64,$(MACHINE)),avx2 avx512 avx512_bf16) \
                        $(if $(filter aarch64 arm64,$(MACHINE)),neon)
NATIVE_LEVELS = $(filter portable neon $(patsubst avx512vl,avx512,$(shell grep -sm1 ^flags /proc/cpuinfo)),$(SIMD_LEVELS))
# A first `make demo` compiles only what this machine runs.
ifeq ($(MAKECMDGOALS)$(wildcard $(BUILD)/libdlm.a),demo)
  SIMD_LEVELS := $(lastword $(NATIVE_LEVELS))
  CUDA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),,0)
endif
# GCC must be told to lift the tests of a row's type out of a kernel's loops.
KERNEL_FLAGS := $(if $(CXX_IS_CLANG)$(SANITIZE),,-funswitch-loops --param=max-unswitch-insns=100)
SIMD_FLAGS_portable := -DDLM_SIMD_PORTABLE
SIMD_FLAGS_avx2 := -mavx2 -mfma
SIMD_FLAGS_avx512 := $(SIMD_FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl
SIMD_FLAGS_avx512_bf16 := $(SIMD_FLAGS_avx512) -mavx512bf16 -mavx512vnni

SIMD_SOURCES := $(sort $(wildcard ops/*/cpu*.cpp))
LIBRARY_FOLDERS := engine ops data models sample eval train
# The sources of some folders and of the folders directly inside them.
sources_in = $(sort $(wildcard $(1:%=%/*.cpp) $(1:%=%/*/*.cpp)))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))

SIMD_OBJECTS := $(foreach level,$(SIMD_LEVELS),$(SIMD_SOURCES:%=$(BUILD)/obj/%.$(level).o))
LIBRARY_OBJECTS := $(call objects,$(filter-out $(SIMD_SOURCES),$(call sources_in,$(LIBRARY_FOLDERS))))
ENGINE_OBJECTS := $(filter $(BUILD)/obj/engine/% $(BUILD)/obj/ops/%,$(LIBRARY_OBJECTS))
DATA_OBJECTS := $(filter $(BUILD)/obj/data/%,$(LIBRARY_OBJECTS))
CLI_OBJECTS := $(call objects,$(call sources_in,cli))
DEVICE_OBJECTS :=
ifneq ($(MAKECMDGOALS),lines)
include scripts/make/devices.mk
endif

.PHONY: all clean FORCE
all: $(BUILD)/dlm $(BUILD)/libdlm.a

$(BUILD)/dlm: $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(CLI_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

# The engine and the ops, joined into one object. From an archive of many, a linker would drop the kernels and
# devices, which register themselves and which nothing names, and would not keep the SIMD levels in order.
# data/ is a second one, which a program takes only if it saves or loads weights.
$(BUILD)/libdlm.a: $(DATA_OBJECTS) $(ENGINE_OBJECTS) $(DEVICE_OBJECTS) $(SIMD_OBJECTS) $(BUILD)/cuda.settings \
                   $(BUILD)/parallel.settings
	@echo "  link    $@"
	@$(CXX) -r -nostdlib $(DATA_OBJECTS) -o $(BUILD)/obj/data.o
	@$(CXX) -r -nostdlib $(filter-out $(DATA_OBJECTS),$(filter %.o,$^)) -o $(BUILD)/obj/libdlm.o
	@rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/data.o $(BUILD)/obj/libdlm.o

# Flag parsing is never hot, and its library is slow to optimise. Unoptimised objects are linked after the
# library, whose optimised copies of inline functions then win.
$(CLI_OBJECTS): private OPT := -O0

# Parsing the libraries' headers again for each file is nearly half of a build. GCC keeps them parsed, once for
# each set of flags, and picks the copy that fits. A compiler cache does better without.
ifeq ($(CXX_IS_CLANG)$(LAUNCHER),)
HEADERS := $(BUILD)/generated/library_headers.h
$(LIBRARY_OBJECTS) $(CLI_OBJECTS) $(SIMD_OBJECTS): private PRECOMPILED := -include $(HEADERS)
$(LIBRARY_OBJECTS): | $(HEADERS).gch/library
$(CLI_OBJECTS): | $(HEADERS).gch/cli
$(foreach level,$(SIMD_LEVELS),$(eval $(filter %.$(level).o,$(SIMD_OBJECTS)): | $(HEADERS).gch/$(level)))
$(HEADERS).gch/cli: private OPT := -O0
$(HEADERS).gch/%: $(HEADERS) $(BUILD)/settings
	@mkdir -p $(@D)
	@echo "  compile the libraries' headers ($*)"
	@$(CXX) $(FLAGS) $(OPT) $(SANITIZERS) $(CXXFLAGS) $(SIMD_FLAGS_$*) -x c++-header $< -o $(HEADERS).$*
	@mv $(HEADERS).$* $@
$(HEADERS): scripts/make/library_headers.h
	@mkdir -p $(@D) && cp $< $@
endif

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

## Headers that the build writes

GENERATED := $(addprefix $(BUILD)/generated/,version.h commit.h simd_levels.h built_in_recipes.h sandbox_runner.h arrow_rows.h \
                                               chat_template.h built_in_tunings.h)

# Each is rewritten only when its value changes. A tarball has its commit in .commit.
COMMIT = $(shell { [ -e .git ] && git describe --always --dirty --abbrev=40 --exclude='*' || cat .commit || \
                   echo unknown; } 2>/dev/null)
$(BUILD)/generated/version.h: DEFINITION = DLM_VERSION "$(VERSION)"
$(BUILD)/generated/commit.h: DEFINITION = DLM_COMMIT "$(COMMIT)"
$(BUILD)/generated/simd_levels.h: DEFINITION = DLM_SIMD_LEVELS "$(SIMD_LEVELS:%=cpu:%) "
$(addprefix $(BUILD)/generated/,version.h commit.h simd_levels.h): FORCE
	@mkdir -p $(@D)
	@printf '\043define %s\n' '$(DEFINITION)' > $@.new
	@cmp -s $@.new $@ || cp $@.new $@; rm $@.new

# One {name, text} initialiser for each recipe and each tuning table, so that the program needs no checkout.
$(BUILD)/generated/built_in_recipes.h: $(sort $(wildcard train/recipes/*.toml))
$(BUILD)/generated/built_in_tunings.h: $(sort $(wildcard train/tuning/*.json))
$(addprefix $(BUILD)/generated/,built_in_recipes.h built_in_tunings.h):
	@mkdir -p $(@D)
	@for file in $^; do \
	  printf '{"%s", R"text(' "$$(basename $${file%.*})"; cat $$file; printf ')text"},\n'; \
	done > $@

# Python scripts as string literals, for the same reason.
$(BUILD)/generated/sandbox_runner.h: eval/programs/sandbox_runner.py
$(BUILD)/generated/arrow_rows.h: data/readers/arrow_rows.py
$(BUILD)/generated/chat_template.h: data/tokenizer/chat_template.py
$(addprefix $(BUILD)/generated/,sandbox_runner.h arrow_rows.h chat_template.h):
	@mkdir -p $(@D)
	@{ printf 'R"python('; cat $^; printf ')python"\n'; } > $@

# The page of `dlm report` as a string literal, with each line "@include FILE" replaced by that file.
$(BUILD)/generated/report_page.h: cli/report/page.html $(wildcard cli/report/*.js cli/report/*.css)
	@mkdir -p $(@D)
	@{ printf 'R"page('; \
	   awk '$$1 == "@include" { while ((getline line < ("$(<D)/" $$2)) > 0) print line; next } 1' $<; \
	   printf ')page"\n'; } > $@

$(LIBRARY_OBJECTS) $(CLI_OBJECTS): | $(GENERATED)
$(call objects,cli/report/report.cpp) $(BUILD)/tidy/cli/report/report.cpp.ok: $(BUILD)/generated/report_page.h

include scripts/make/checks.mk scripts/make/gpu_checks.mk scripts/make/install.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
