# The benchmarks, each beside its peer.
.PHONY: bench

$(BUILD)/peak: bench/peak.cpp engine/cpu/simd.h $(call objects,engine/profiler.cpp)
	$(CXX) $(FLAGS) -O2 -march=native $(LINK_FLAGS) $(filter-out %.h,$^) -o $@

bench: $(BUILD)/dlm $(BUILD)/peak python
	$(PYTHON) -m bench.matmul --build $(BUILD)
	$(PYTHON) -m bench.train_step --dlm $(BUILD)/dlm $(BENCH_FLAGS)
	$(if $(MPI_FOUND),$(PYTHON) -m bench.ranks --dlm $(BUILD)/dlm)
