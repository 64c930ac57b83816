# Headers that the build writes.
GENERATED += $(addprefix $(BUILD)/generated/,version.h commit.h built_in_recipes.h sandbox_runner.h arrow_rows.h)

$(BUILD)/generated/version.h: Makefile
	@mkdir -p $(@D)
	@printf '\043define DLM_VERSION "%s"\n' $(VERSION) > $@

# Rewritten only when the commit changes, and included by one small file.
$(BUILD)/generated/commit.h: FORCE
	@mkdir -p $(@D)
	@printf '\043define DLM_COMMIT "%s"\n' "$$(scripts/commit)" > $@.new
	@cmp -s $@.new $@ || cp $@.new $@; rm $@.new

# One {name, text} initialiser for each recipe, so that the program needs no checkout.
$(BUILD)/generated/built_in_recipes.h: $(sort $(wildcard train/recipes/*.toml))
	@mkdir -p $(@D)
	@for file in $^; do \
	  printf '{"%s", R"toml(' "$$(basename $$file .toml)"; cat $$file; printf ')toml"},\n'; \
	done > $@

# Python scripts as string literals, for the same reason.
$(BUILD)/generated/sandbox_runner.h: eval/sandbox_runner.py
$(BUILD)/generated/arrow_rows.h: data/readers/arrow_rows.py
$(addprefix $(BUILD)/generated/,sandbox_runner.h arrow_rows.h):
	@mkdir -p $(@D)
	@{ printf 'R"python('; cat $^; printf ')python"\n'; } > $@

$(LIBRARY_OBJECTS) $(CLI_OBJECTS): | $(GENERATED)
