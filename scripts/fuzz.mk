# make fuzz: runs each parser under libFuzzer and the sanitizers. An input that fails is left in build/fuzz/.
#
# FUZZ_SECONDS=60 (for each target)   FUZZ_TARGETS="table shard"   FUZZ_CXX=clang++-18
FUZZ_SECONDS ?= 20
FUZZ_TARGETS ?= $(patsubst tests/fuzz/%_fuzz.cpp,%,$(sort $(wildcard tests/fuzz/*_fuzz.cpp)))
FUZZ_CXX ?= clang++
FUZZ_SOURCES := tests/fuzz/main.cpp data/files.cpp data/json_line.cpp data/records.cpp data/safetensors.cpp \
                data/bounded_json.cpp data/child_process.cpp data/spool.cpp data/shard.cpp data/tokenizer.cpp \
                $(sort $(wildcard data/readers/*.cpp data/tokenizer/*.cpp))

.PHONY: fuzz
fuzz:
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/fuzz CXX=$(FUZZ_CXX) CUDA=0 MPI=0 SANITIZE=1 \
	  CXXFLAGS="-fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS" $(FUZZ_TARGETS:%=run-fuzzer-%)

$(FUZZ_TARGETS:%=$(BUILD)/%_fuzz): $(BUILD)/%_fuzz: $(call objects,tests/fuzz/%_fuzz.cpp $(FUZZ_SOURCES))
	@$(CXX) -fsanitize=fuzzer $(SANITIZERS) $(LINK_FLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

# New inputs go to the first folder, so the seeds stay as they are.
run-fuzzer-%: $(BUILD)/%_fuzz
	@mkdir -p $(BUILD)/corpus/$*
	@$< $(BUILD)/corpus/$* tests/fuzz/seeds/$* -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
	  -artifact_prefix=$(BUILD)/$*- > $(BUILD)/$*.log 2>&1 || { tail -n 60 $(BUILD)/$*.log; exit 1; }
	@echo "  fuzz $*: $$(tail -n 1 $(BUILD)/$*.log)"
