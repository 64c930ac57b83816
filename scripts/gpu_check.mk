# make gpu-check    on a machine with a GPU: every check and benchmark, into build/gpu-report.md
# make gpu-bundle   the same as one folder, for a GPU machine that cannot build it (set CUDA_ARCHS)
#
# STAGES="ops step" runs only those. With EMULATED=1 either one is rehearsed on the emulator.
CHECKED_PROGRAMS := $(addprefix $(BUILD)/,$(if $(EMULATED),emulate/dlm emulate/unit_tests,dlm cuda_tests))
BUNDLE := $(BUILD)/gpu-bundle
# Every Linux has the first of these, and every CUDA machine has cuBLAS, which is far too large to carry.
NOT_BUNDLED := lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cublas|cublasLt|cudart)\.so|ld-linux

ifneq ($(and $(filter gpu-check gpu-bundle,$(MAKECMDGOALS)),$(if $(EMULATED)$(CUDA_TARGETS),,missing)),)
  $(error This build has no CUDA. EMULATED=1 rehearses the check without it)
endif

.PHONY: gpu-check gpu-bundle
# It downloads nothing, so it takes this machine's Python, with PyTorch if that has it.
gpu-check: $(CHECKED_PROGRAMS)
	$(if $(VENV),python3,$(PYTHON)) scripts/gpu_check.py --dlm $< --tests $(word 2,$^) --out $(BUILD)/gpu-report.md \
	  $(STAGES)

gpu-bundle: $(CHECKED_PROGRAMS)
	rm -rf $(BUNDLE) && mkdir -p $(BUNDLE)/lib
	strip $< -o $(BUNDLE)/dlm
	strip $(word 2,$^) -o $(BUNDLE)/cuda_tests
	@cp -L $$(ldd $^ | awk '$$2 == "=>" { print $$3 }' | grep -Ev '$(NOT_BUNDLED)' | sort -u) $(BUNDLE)/lib
	@cp --parents scripts/gpu_*.py $$(find bench tests -name '*.py') $(BUNDLE)
	@echo "$$(du -sh $(BUNDLE)): copy it over, and there run python3 gpu-bundle/scripts/gpu_check.py"
