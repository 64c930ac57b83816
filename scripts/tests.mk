# This test's own arithmetic runs over millions of rows.
$(BUILD)/obj/tests/sample/exact_posterior_test.cpp.o: private CXXFLAGS += -O1
