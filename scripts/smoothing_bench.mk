# The sampling steps of bench/smoothing.py.
$(BUILD)/smoothing_bench: $(call objects,bench/smoothing.cpp) $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(SIMD_OBJECTS)
	$(LINK)
