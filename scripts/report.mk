# The page of `dlm report` as a string literal, with each line "@include FILE" replaced by that file.
$(BUILD)/generated/report_page.h: cli/report/page.html $(wildcard cli/report/*)
	@mkdir -p $(@D)
	@{ printf 'R"page('; \
	   awk '$$1 == "@include" { while ((getline line < ("$(<D)/" $$2)) > 0) print line; next } 1' $<; \
	   printf ')page"\n'; } > $@

$(call objects,cli/report.cpp) $(BUILD)/tidy/cli/report.cpp.ok: $(BUILD)/generated/report_page.h
