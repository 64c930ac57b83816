# The benchmarks, each beside its peer.
.PHONY: bench

# BENCH_FLAGS takes --quick and the names of rows, which python -m bench --help lists. Without it, the
# benchmarks outside that table follow.
bench: $(BUILD)/dlm $(if $(BENCH_FLAGS),,$(BUILD)/smoothing_bench) python
	$(PYTHON) -m bench --dlm $(BUILD)/dlm $(BENCH_FLAGS)
	$(if $(BENCH_FLAGS),,$(PYTHON) -m bench.smoothing --build $(BUILD))
	$(if $(BENCH_FLAGS),,$(if $(MPI_FOUND),$(PYTHON) -m bench.ranks --dlm $(BUILD)/dlm))

# The sampling steps of bench/smoothing.py.
$(BUILD)/smoothing_bench: $(call objects,bench/smoothing.cpp) $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)

# Our side of bench/tokenizer.py.
$(BUILD)/tokenizer_bench: $(call objects,bench/tokenizer.cpp) $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)
