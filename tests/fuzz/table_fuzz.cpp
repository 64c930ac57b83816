#include "data/tokenizer/unicode.h"
#include "tests/data/parse_records.h"
#include "tests/fuzz/fuzz.h"

// The first byte picks the file's extension, the second the options; the rest is the file.
void dlm::check(std::string_view input) {
  if (input.size() < 2) return;
  const char* names[] = {"input.csv", "input.tsv", "input.jsonl", "input.json", "input.txt", "input"};
  const ReadOptions options[] = {{},
                                 {.source = "a", .targets = {"b", "c"}},
                                 {.source = "1", .targets = {"2+3"}, .header = "no"},
                                 {.targets = {"a"}, .quoting = "csv"},
                                 {.targets = {"1"}, .header = "yes", .quoting = "none"},
                                 {.documents = "paragraph"},
                                 {.documents = "separator"},
                                 {.documents = "file"},
                                 {.source = "system+user", .targets = {"assistant"}}};
  const auto pick = [&](const auto& list, size_t i) {
    return list[static_cast<uint8_t>(input[i]) % std::size(list)];
  };
  parse_records(input.substr(2), pick(names, 0), pick(options, 1), [](const Record& record) {
    expect(!record.targets.empty(), "a record has no target");
    expect(record.source == tokenizer::valid_utf8(record.source), "a source is broken UTF-8");
    for (const std::string& text : record.targets) {
      expect(!text.empty() && text == tokenizer::valid_utf8(text), "a target is empty or broken UTF-8");
    }
  });
}
