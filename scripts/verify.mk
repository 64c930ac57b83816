# The demo, the tests and the linters.
.PHONY: demo python test test-unit test-python test-judges lint lint-cpp lint-python

DEMO_MINUTES ?= 3
demo: $(BUILD)/dlm
	@rm -rf $(BUILD)/demo
	$(BUILD)/dlm train clock-tiny --minutes $(DEMO_MINUTES) --set train.samples=1 --out $(BUILD)/demo
	$(BUILD)/dlm eval $(BUILD)/demo --examples 3 --sweep sampler=standard,confidence,ssd,ar --save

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

test: test-unit test-python
test-unit: $(BUILD)/unit_tests
	$(BUILD)/unit_tests
test-python: $(BUILD)/dlm python | $(if $(filter test,$(MAKECMDGOALS)),test-unit)
	DLM_BUILD=$(BUILD) $(PYTHON) -m pytest -q $(PYTEST_FLAGS) $(PYTEST_FILES)
test-judges: $(JUDGE_VENV)/ready
	DLM_BUILD=$(BUILD) $(JUDGE_VENV)/bin/python -m pytest -q tests/cli/judge_test.py
test-emulated cuda-report: python

FOLDERS := engine ops data models sample eval train cli include examples tests bench scripts
named = -type f \( $(foreach suffix,$(1),-name '*.$(suffix)' -o) -false \)
files_named = $(sort $(shell find $(FOLDERS) $(call named,$(1))))
# CUDA's probe is for nvcc alone.
TIDY_SOURCES := $(filter-out scripts/cuda_probe.cu $(if $(MPI_FOUND),,$(MPI_SOURCES)),$(call files_named,cpp cu))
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
