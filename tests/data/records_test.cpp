#include "data/readers/records.h"

#include <unistd.h>

#include <random>

#include "engine/error.h"
#include "tests/catch.h"
#include "tests/data/parse_records.h"
#include "tests/scratch_folder.h"

// tests/cli/readers_test.py has the formats. Here is what `dlm data --print` cannot show.
namespace dlm {
namespace {

using Texts = std::vector<std::string>;

Texts aligned(const std::string& name, const std::string& bytes, const ReadOptions& options) {
  const ScratchFolder folder;
  Texts texts;
  read_aligned(folder.write(name, bytes), options, nullptr, [&](const Record& record, bool is_line) {
    texts.push_back(concat(is_line ? "line" : record.source, ":", record.targets.at(0)));
  });
  return texts;
}

TEST_CASE("aligned reading keeps empty rows and exact texts") {
  const ReadOptions options{.targets = {"text"}, .label = "setting", .may_be_lines = true};
  CHECK(aligned("t", " a\n\n{b\tc", options) == Texts{"line: a", "line:", "line:{b\tc"});
  CHECK(aligned("t", "{\"text\": \" a \", \"setting\": 2}\n\n{\"text\": \"\"}", options) ==
        Texts{"2: a ", ":"});
  CHECK(aligned("t", "id\ttext\n1\t\n\t\n3\tc\n", options) == Texts{":", ":", ":c"});
  CHECK_THROWS_WITH(aligned("t.jsonl", "{\"text\": \"a\"}\n{\"txet\": \"b\"}", options),
                    Mentions("t.jsonl:2: this record lacks"));
}

TEST_CASE("lines from a pipe are taken before more are waited for") {
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  Texts unsent{"o\nthree", "one\ntw"}, events;
  const auto send_more = [&] {
    events.emplace_back("wait");
    if (unsent.empty()) return void(close(ends[1]));
    CHECK(write(ends[1], unsent.back().data(), unsent.back().size()) > 0);
    unsent.pop_back();
  };
  read_aligned(
      concat("/dev/fd/", ends[0]), {}, nullptr,
      [&](const Record& record, bool) { events.push_back(record.targets[0]); }, send_more);
  close(ends[0]);
  CHECK(events == Texts{"wait", "one", "wait", "two", "wait", "three"});
}

TEST_CASE("mutated files give clean records or an input error") {
  const Texts seeds{"sep=;\na;b\r\n\"x\"\"y\";\"z\nw\"\n1 2;3 4\n", "a\tb\n\"x y\tz\nu v\tw\"\n\"p\nq\"\tr\n",
                    "[{\"a\": [\"x\", 1.5], \"b\": {\"c\": null}},\n{\"a\": \"\\u00e9\", \"b\": \"y\"}]",
                    "one\n\ntwo<|endoftext|>\n"};
  const Texts names{"f.csv", "f.tsv", "f.json", "f.txt"};
  const std::string alphabet = "\"\t\n\r,;[]{}\\ a\xFF";
  std::mt19937 random(5);
  int read = 0, refused = 0, unclean = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string file = seeds[trial % 4];
    for (unsigned edits = random() % 4; edits > 0; --edits) {
      const size_t at = random() % file.size(), removed = random() % 2;
      file.replace(at, removed, 1, alphabet[random() % alphabet.size()]);
    }
    const ReadOptions options = trial % 8 < 3 ? ReadOptions{.targets = {"a"}} : ReadOptions{};
    try {
      parse_records(file, names[trial % 4], options, [&](const Record& record) {
        unclean += record.targets.empty();
        for (const std::string& text : record.targets) unclean += text.empty() || text != field_text(text);
      });
      ++read;
    } catch (const InputError& error) {
      refused += 1;
      unclean += !std::string_view(error.what()).starts_with(names[trial % 4]);
    }
  }
  CHECK(unclean == 0);
  CHECK(read > 200);
  CHECK(refused > 200);
}

TEST_CASE("read_lines keeps files aligned") {
  const ScratchFolder folder;
  CHECK(read_lines(folder.write("a", "\xEF\xBB\xBFone\r\n\r\n two \nthr\ree")) ==
        Texts{"one", "", " two ", "thr\ree"});
  CHECK(read_lines(folder.write("b", "one\r\rtwo\r")) == Texts{"one", "", "two"});
  CHECK(read_lines(folder.write("c", "")).empty());
}

}  // namespace
}  // namespace dlm
