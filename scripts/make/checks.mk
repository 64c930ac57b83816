# Checking the program: its demo, tests, linters, fuzzers and benchmarks. docs/building.md describes each target.
.PHONY: demo python test test-unit test-python test-judges test-neon test-sanitized lint lint-cpp lint-python fuzz \
        bench recipe-reference lines

DEMO_MINUTES ?= 3
demo: $(BUILD)/dlm
	@rm -rf $(BUILD)/demo
	$(BUILD)/dlm train clock-tiny --minutes $(DEMO_MINUTES) --set train.samples=1 --out $(BUILD)/demo
	$(BUILD)/dlm eval $(BUILD)/demo --examples 3 --sweep sampler=standard,confidence,ssd,ar --save

## Python

# Without PYTHON=..., a list of packages gets an environment that every checkout with that list shares. The
# judges have their own, because transformers needs an older tokenizers than the one we compare with; it
# borrows the first one's PyTorch.
environment = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/dlm/python-$(firstword $(shell cat $(1) | cksum))
packages_folder = $(1) -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
JUDGE_VENV := $(call environment,scripts/requirements.txt scripts/requirements-judge.txt)
ifeq ($(PYTHON),)
VENV := $(call environment,scripts/requirements.txt)
PYTHON := $(VENV)/bin/python
python: $(VENV)/ready
$(VENV)/ready:
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --no-compile -r scripts/requirements.txt
	@touch $@
endif
$(JUDGE_VENV)/ready: | python
	$(PYTHON) -m venv $(JUDGE_VENV)
	$(call packages_folder,$(PYTHON)) > "$$($(call packages_folder,$(JUDGE_VENV)/bin/python))/borrowed.pth"
	$(JUDGE_VENV)/bin/python -m pip install --quiet --no-compile -r scripts/requirements-judge.txt
	@touch $@

## Tests

TEST_SOURCES ?= $(sort $(wildcard $(LIBRARY_FOLDERS:%=tests/%/*_test.cpp)))
TEST_OBJECTS := $(call objects,tests/main.cpp $(TEST_SOURCES))
CATCH_LIBS = $(shell printf '\043include <catch2/catch_session.hpp>\n' | \
               $(CXX) $(FLAGS) -x c++ -E - >/dev/null 2>&1 && echo -lCatch2)

# Test bodies are slow to optimise and never hot, but for one whose own arithmetic runs over millions of rows.
$(TEST_OBJECTS): private OPT := -O0
$(BUILD)/obj/tests/sample/exact_posterior_test.cpp.o: private CXXFLAGS += -O1

$(BUILD)/unit_tests: LIBS += $(CATCH_LIBS)
$(BUILD)/unit_tests: $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(TEST_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

test: test-unit test-python
test-unit: $(BUILD)/unit_tests
	$(BUILD)/unit_tests
test-python: $(BUILD)/dlm $(PORT_PROGRAM) python | $(if $(filter test,$(MAKECMDGOALS)),test-unit)
	DLM_BUILD=$(BUILD) $(PYTHON) -m pytest -q --ignore tests/scripts/install_test.py $(PYTEST_FLAGS) $(PYTEST_FILES)
test-judges: $(JUDGE_VENV)/ready
	PATH="$$PATH:$(dir $(PYTHON))" DLM_BUILD=$(BUILD) $(JUDGE_VENV)/bin/python -m pytest -q \
	  tests/scripts/judge_test.py tests/cli/transformers_test.py

# The engine's and the ops' tests alone. They need no library but Catch2's one header, so they can be cross-compiled.
OP_TEST_OBJECTS := $(ENGINE_OBJECTS) $(filter $(addprefix $(BUILD)/obj/tests/,main% engine/% ops/%),$(TEST_OBJECTS))
$(BUILD)/op_tests: LIBS = $(CATCH_LIBS)
$(BUILD)/op_tests: $(OP_TEST_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

NEON_CXX ?= aarch64-linux-gnu-g++
NEON_RUNNER ?= qemu-aarch64
test-neon:
	$(MAKE) $(BUILD)/neon/op_tests BUILD=$(BUILD)/neon CXX=$(NEON_CXX) CUDA=0 MPI=0 DEPS= LDFLAGS=-static SIMD_LEVELS="portable neon"
	$(NEON_RUNNER) $(BUILD)/neon/op_tests

# The code that opens users' files, less the one file that needs the engine.
READER_SOURCES := $(call sources_in,data/io data/readers data/tokenizer) data/corpus/shard.cpp
READER_OBJECTS := $(call objects,$(filter-out data/io/weights.cpp,$(READER_SOURCES)))
$(BUILD)/core_tests: LIBS += $(CATCH_LIBS)
$(BUILD)/core_tests: $(READER_OBJECTS) $(OP_TEST_OBJECTS) \
                     $(call objects,$(patsubst %,tests/data/%_test.cpp,files records safetensors tokenizer)) $(SIMD_OBJECTS)
	$(LINK)

# A short form of `make test SANITIZE=1`: the code that handles raw memory, at the SIMD levels that this machine runs.
test-sanitized:
	@$(MAKE) --no-print-directory $(BUILD)/sanitized-core/core_tests BUILD=$(BUILD)/sanitized-core SANITIZE=1 \
	  CUDA=0 MPI=0 OPT="-O0 -g1" KERNEL_FLAGS=-O1 SIMD_LEVELS="$(NATIVE_LEVELS)"
	$(BUILD)/sanitized-core/core_tests

## Fuzzers

# Each parser under libFuzzer and the sanitizers. An input that fails is left in build/fuzz/.
# FUZZ_SECONDS=60 (for each target)   FUZZ_TARGETS="table shard"   FUZZ_CXX=clang++-18
FUZZ_SECONDS ?= 20
FUZZ_TARGETS ?= $(patsubst tests/fuzz/%_fuzz.cpp,%,$(sort $(wildcard tests/fuzz/*_fuzz.cpp)))
FUZZ_CXX ?= clang++

fuzz:
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/fuzz CXX=$(FUZZ_CXX) CUDA=0 MPI=0 SANITIZE=1 \
	  CXXFLAGS="-fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS" $(FUZZ_TARGETS:%=run-fuzzer-%)

$(FUZZ_TARGETS:%=$(BUILD)/%_fuzz): $(BUILD)/%_fuzz: $(call objects,tests/fuzz/%_fuzz.cpp tests/fuzz/main.cpp) $(READER_OBJECTS)
	@$(CXX) -fopenmp -fsanitize=fuzzer $(SANITIZERS) $(LINK_FLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

# New inputs go to the first folder, so the seeds stay as they are.
run-fuzzer-%: $(BUILD)/%_fuzz
	@mkdir -p $(BUILD)/corpus/$*
	@$< $(BUILD)/corpus/$* tests/fuzz/seeds/$* -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
	  -artifact_prefix=$(BUILD)/$*- > $(BUILD)/$*.log 2>&1 || { tail -n 60 $(BUILD)/$*.log; exit 1; }
	@echo "  fuzz $*: $$(tail -n 1 $(BUILD)/$*.log)"

## Linters

FOLDERS := $(LIBRARY_FOLDERS) cli include examples tests bench scripts
named = -type f \( $(foreach suffix,$(1),-name '*.$(suffix)' -o) -false \)
files_named = $(sort $(shell find $(FOLDERS) $(call named,$(1))))
# CUDA's probe is for nvcc alone.
TIDY_SOURCES := $(filter-out scripts/make/cuda_probe.cu $(if $(MPI_FOUND),,$(MPI_SOURCES)),$(call files_named,cpp cu))
TIDY_STAMPS := $(TIDY_SOURCES:%=$(BUILD)/tidy/%.ok)

CLANG_TIDY ?= clang-tidy
lint: lint-cpp lint-python
lint-cpp: $(TIDY_STAMPS)
	@clang-format --dry-run --Werror $(call files_named,h cpp cu cuh)
lint-python: python
	$(PYTHON) -m ruff check --quiet .
	$(PYTHON) -m ruff format --quiet --check .
	$(PYTHON) -m mypy $(filter-out %_test.py tests/conftest.py tests/emulator/%,$(call files_named,py))

# SIMD kernels are read at the highest level, and CUDA files as the emulator compiles them.
tidy_flags = $(if $(filter $(SIMD_SOURCES),$(1)),$(SIMD_FLAGS_$(lastword $(SIMD_LEVELS)))) \
             $(if $(filter %.cu tests/emulator/%,$(1)),-x c++ $(EMULATOR_FLAGS)) \
             $(if $(filter $(MPI_SOURCES),$(1)),$(MPI_FLAGS)) $(if $(filter examples/% tests/library/%,$(1)),-Iinclude)
$(BUILD)/tidy/%.ok: % .clang-tidy $(call files_named,h cuh) | $(GENERATED)
	@mkdir -p $(@D)
	@echo "  tidy    $<"
	@$(CLANG_TIDY) --quiet $< -- $(call tidy_flags,$<) $(FLAGS) -Wno-error >$@.log 2>&1 || { cat $@.log; exit 1; }
	@touch $@

## Benchmarks

# BENCH_FLAGS takes --quick and the names of rows, which python -m bench --help lists. Without it, the
# benchmarks outside that table follow.
bench: $(BUILD)/dlm $(if $(BENCH_FLAGS),,$(BUILD)/smoothing_bench) python
	$(PYTHON) -m bench --dlm $(BUILD)/dlm $(BENCH_FLAGS)
	$(if $(BENCH_FLAGS),,$(PYTHON) -m bench.smoothing --build $(BUILD))
	$(if $(BENCH_FLAGS),,$(if $(MPI_FOUND),$(PYTHON) -m bench.ranks --dlm $(BUILD)/dlm))

# Our side of bench/smoothing.py and bench/tokenizer.py.
$(BUILD)/smoothing_bench $(BUILD)/tokenizer_bench: $(BUILD)/%_bench: $(call objects,bench/%.cpp) $(LIBRARY_OBJECTS) \
                                                   $(DEVICE_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

## Figures for the docs

recipe-reference: $(BUILD)/dlm
	@scripts/recipe_reference $< > $(BUILD)/recipes.md && cp $(BUILD)/recipes.md docs/recipes.md

# Lines of code in each folder, without blank lines and comments.
lines:
	@printf '| folder | lines | of them CUDA |\n|---|---:|---:|\n'
	@code() { find "$$@" -exec cat {} + | grep -cvE '^[[:space:]]*($$|//|# )'; }; \
	for folder in $(FOLDERS); do \
	  echo "| \`$$folder/\` | $$(code $$folder $(call named,h cpp cu cuh py js css)) | $$(code $$folder $(call named,cu cuh)) |"; \
	done
