# make recipe-reference   rewrites docs/recipes.md
# make lines              a table of the lines of code in each folder, without blank lines and comments
.PHONY: recipe-reference lines

recipe-reference: $(BUILD)/dlm
	@scripts/recipe_reference $< > $(BUILD)/recipes.md && cp $(BUILD)/recipes.md docs/recipes.md

lines:
	@printf '| folder | lines | of them CUDA |\n|---|---:|---:|\n'
	@code() { find "$$@" -exec cat {} + | grep -cvE '^[[:space:]]*($$|//|# )'; }; \
	for folder in $(FOLDERS); do \
	  echo "| \`$$folder/\` | $$(code $$folder $(call named,h cpp cu cuh py js css)) | $$(code $$folder $(call named,cu cuh)) |"; \
	done
