#include "data/corpus/dataset.h"

#include <random>
#include <set>

#include "data/corpus/tokenised.h"
#include "data/io/files.h"
#include "tests/data/small_corpora.h"

using namespace dlm;
using namespace dlm::small_corpora;

namespace {

Tokens pair_row(const std::string& source, const std::string& target) {
  const Token begin = bytes().special().begin, end = bytes().special().end;
  return Tokens{begin} + bytes().encode(source) + Tokens{bytes().special().separator} +
         bytes().encode(target) + Tokens{end};
}

}  // namespace

TEST_CASE("a pair is begin, source, separator, target, end, once for each alternative") {
  Files files;
  const Dataset data = files.load(files.pairs("abc\tde\tf\ngh\t\tij\n"));
  CHECK(data.conditional);
  CHECK(all_rows(*data.train) ==
        std::vector<Tokens>{pair_row("abc", "de"), pair_row("abc", "f"), pair_row("gh", "ij")});
  CHECK(data.train->shape(0).prompt == 5);
  CHECK(data.train->shape(0).closed);
  CHECK(data.valid.rows->size() == 0);
  CHECK_THROWS_AS(data.train->at(3), Error);
}

TEST_CASE("long pairs are cut or dropped, and counted") {
  Files files;
  DataOptions options =
      files.pairs("abcdefghijkl\tAB\t\nab\tABCDEFGHIJKL\t\nabcdefgh\tABCDEFGH\t\nab\tAB\t\n");
  options.context = 11;
  const auto rows = [&] { return all_rows(*files.load(options).train); };
  const auto cut_row = [](const char* source, const char* target) {  // only a whole target has an end token
    Tokens row = pair_row(source, target);
    row.pop_back();
    return row;
  };
  SECTION("each side has what the other leaves, and at least half") {
    CHECK(rows() == std::vector<Tokens>{pair_row("abcdef", "AB"), cut_row("ab", "ABCDEFG"),
                                        cut_row("abcd", "ABCDE"), pair_row("ab", "AB")});
    CHECK_THAT(files.notices, Mentions("sources cut to fit the context and length limits, of 4: 2"));
    CHECK_THAT(files.notices, Mentions("targets cut to fit the context and length limits, of 4: 2"));
    const Cuts cuts = load_split(options, bytes(), nullptr).cuts;
    CHECK(std::tuple(cuts.sources, cuts.targets, cuts.dropped, cuts.dropped_tokens) ==
          std::tuple(2, 2, 0, 18));
  }
  SECTION("a target length is reserved") {
    options.target_length = 6;
    CHECK(rows()[2] == cut_row("ab", "ABCDEFG"));
  }
  SECTION("a source length leaves the rest to the target") {
    options.source_length = 3;
    CHECK(rows()[2] == cut_row("abc", "ABCDEF"));
  }
  SECTION("dropped") {
    options.drop_long = true;
    CHECK(rows() == std::vector<Tokens>{pair_row("ab", "AB")});
    CHECK_THAT(files.notices, Mentions("dropped to fit the context and length limits, of 4: 3"));
    CHECK(load_split(options, bytes(), nullptr).record_of_row == std::vector<int64_t>{3});
    options.context = 5;
    CHECK_THROWS_WITH(rows(), Mentions("no training row fits"));
  }
}

TEST_CASE("no lengths give a row over the context, or a prompt that leaves no room") {
  Files files;
  const Texts words = random_words(60, 1);
  std::string table;
  for (size_t i = 0; i < words.size(); i += 2) table += words[i] + "\t" + words[i + 1] + "\t\n";
  DataOptions options = files.pairs(table);
  options.context = GENERATE(5, 6, 24);
  options.source_length = GENERATE(0, 1, 12, 99);
  options.target_length = GENERATE(0, 1, 12, 99);
  const Dataset data = files.load(options);
  for (const Tokens& row : all_rows(*data.train)) CHECK(std::ssize(row) <= options.context);
  CHECK(std::ssize(encode_prompt(std::string(200, 'x'), true, options, bytes(), files.notice)) <=
        options.context - 2);
}

TEST_CASE("a prompt is the start of the row that training saw") {
  Files files;
  DataOptions options = files.pairs("abcdefgh\tAB\t\n");
  options.source_length = 5;
  const Example example = files.load(options).train->at(0);
  CHECK(encode_prompt(" abcdefgh ", true, options, bytes(), files.notice) ==
        Tokens(example.tokens.begin(), example.tokens.begin() + example.shape.prompt));
  CHECK_THAT(files.notices, Mentions("a prompt of 8 tokens was cut to its first 5"));
  options.context = 5;
  CHECK(encode_prompt("abcd ", false, options, bytes(), files.notice) ==
        Tokens{bytes().special().begin} + bytes().encode("cd "));
  options.context = 32;
  CHECK(encode_prompt(std::string(70, 'x'), false, options, bytes(), files.notice).size() == 24);
}

TEST_CASE("rows score every token of every document once, each prompted by the token before") {
  Files files;
  if (GENERATE(false, true)) files.tokenizer = bytes_with_one_special();
  const Texts words = random_words(300, 2);
  DataOptions options = files.documents(words);
  options.context = GENERATE(2, 7, 64);
  options.target_length = GENERATE(0, 12);
  const Dataset data = files.load(options);
  const Token begin = files.tokenizer.special().begin, end = files.tokenizer.special().end;
  std::vector<Tokens> expected, joined;
  for (const std::string& word : words) {
    expected.push_back(Tokens{begin} + bytes().encode(word) + Tokens{end});
  }
  const int longest = std::min(options.context, options.target_length > 0 ? 14 : 99);
  bool closed = true, prompted = true;
  int64_t row = 0;
  for (const Tokens& tokens : all_rows(*data.train)) {
    if (closed) joined.push_back({begin});
    closed = data.train->shape(row++).closed;
    prompted &= tokens[0] == joined.back().back() && (closed || std::ssize(tokens) == longest);
    joined.back().insert(joined.back().end(), tokens.begin() + 1, tokens.end());
  }
  CHECK(prompted);
  CHECK(joined == expected);
  CHECK(data.cuts.dropped_tokens == 0);
}

TEST_CASE("packed rows are slices of the documents end to end") {
  Files files;
  if (GENERATE(false, true)) files.tokenizer = bytes_with_one_special();
  const Texts words = random_words(100, 3);
  DataOptions options = files.documents(words);
  options.pack = true;
  options.context = 50;
  const Token begin = files.tokenizer.special().begin, end = files.tokenizer.special().end;
  Tokens stream;
  for (const std::string& word : words) {
    if (stream.empty() || begin != end) stream.push_back(begin);
    stream = stream + bytes().encode(word) + Tokens{end};
  }
  std::vector<Tokens> expected;
  for (auto first = stream.begin(); stream.end() - first >= 50; first += 49)
    expected.emplace_back(first, first + 50);
  CHECK(all_rows(*files.load(options).train) == expected);
  CHECK_THAT(files.notices,
             Mentions(concat("tokens dropped after the last full row: ", (stream.size() - 1) % 49)));
  expected.emplace_back(stream.begin() + 49 * std::ssize(expected), stream.end());
  CHECK(all_rows(*load_split(options, files.tokenizer, nullptr).rows) == expected);
  options.context = 100'000;
  CHECK(all_rows(*files.load(options).train) == std::vector<Tokens>{stream});
}

TEST_CASE("validation takes whole sources, chosen by content") {
  Files files;
  Texts lines;
  for (const char* reference : {"\tfirst\t", "\tsecond\tthird"}) {
    for (int source = 0; source < 1000; ++source) lines.push_back(concat("s", source, reference));
  }
  const auto held_out = [&](double share, int limit) {
    DataOptions options = files.pairs(as_lines(lines));
    options.valid_share = share;
    options.valid_limit = limit;
    const Dataset data = files.load(options);
    std::set<std::string> sources;
    for (const Record& record : data.valid.pairs) {
      CHECK(record.targets.size() == 3);
      sources.insert(record.source);
    }
    CHECK(data.valid.rows->size() == 3 * std::ssize(sources));
    CHECK(data.train->size() == 3000 - data.valid.rows->size());
    return sources;
  };
  const std::set<std::string> sources = held_out(0.1, 1000);
  CHECK(sources.size() == Approx(100).margin(30));
  std::reverse(lines.begin(), lines.end());
  CHECK(held_out(0.1, 1000) == sources);
  CHECK(held_out(0.1, 7).size() == 7);
  CHECK(held_out(1e-12, 7).size() == 1);
  CHECK(held_out(0.999999, 5000).size() == 999);
  CHECK_THROWS_WITH(held_out(1, 7), Mentions("data.valid_share"));
}

TEST_CASE("the held-out share is bounded in size") {
  Files files;
  const auto held_share = [&](DataOptions options) {
    options.valid_share = 0.05;
    const Dataset data = files.load(options);
    const auto tokens = [](const Corpus& rows) {
      double sum = 0;
      for (int64_t row = 0; row < rows.size(); ++row) sum += rows.shape(row).target;
      return sum;
    };
    return tokens(*data.valid.rows) / (tokens(*data.valid.rows) + tokens(*data.train));
  };
  const unsigned seed = GENERATE(1, 2, 3, 4);
  const Texts words = random_words(3000, seed);
  std::string novel, table;
  for (const std::string& word : words) novel += word + " ";
  CHECK(held_share(files.documents({novel, "a line of notes"})) == Approx(0.05).margin(0.002));
  CHECK(held_share(files.documents({novel})) == Approx(0.05).margin(0.002));
  CHECK(held_share(files.documents({novel, "x" + novel, "y" + novel})) == Approx(0.05).margin(0.002));
  for (size_t i = 0; i < words.size(); ++i) table += concat("source ", seed + i % 3, "\t", words[i], "\t\n");
  CHECK(held_share(files.pairs(table)) == Approx(0.05).margin(0.02));
}

TEST_CASE("a document that is cut loses no text, and its end has no say in the tokenizer") {
  Files files;
  std::string novel;
  for (int i = 0; i < 1000; ++i) novel += i < 951 ? "abé " : "xyé ";
  DataOptions options = files.documents({novel});
  options.valid_share = 0.05;
  options.context = 10'000;
  const Dataset data = load_dataset(options, {}, nullptr);
  const auto text = [&](const Corpus& rows) { return data.tokenizer.decode(rows.at(0).tokens); };
  CHECK(text(*data.train) + " " + text(*data.valid.rows) + " " == novel);
  CHECK(data.tokenizer.encode("ab").size() == 1);
  CHECK(data.tokenizer.encode("xy").size() == 2);
}

TEST_CASE("trained texts are found again, whatever the context and the packing") {
  Files files;
  if (GENERATE(false, true)) files.tokenizer = bytes_with_one_special();
  const size_t room = GENERATE(0, 1 << 20);
  const auto trained_on = [&](const DataOptions& options) {
    Spool spool(room);
    TrainedTexts::write_hashes(tokenise(options, files.tokenizer, {}, nullptr).train,
                               files.tokenizer.special(), [&](std::string_view part) { spool.write(part); });
    TrainedTexts texts;
    texts.add(spool.finish(), "hashes");
    return texts;
  };
  using Flags = std::vector<bool>;
  const std::string start(512, 'a');
  const TrainedTexts texts = trained_on(files.documents({"seen", start + "b"}));
  DataOptions options = files.documents({"other", start + std::string(200, 'c'), "seen"});
  options.context = 257;
  const auto overlap = [&] { return texts.overlap(load_split(options, files.tokenizer, nullptr)); };
  CHECK(overlap().rows == Flags{false, true, true, false, true});
  options.pack = true;
  options.context = 301;
  CHECK(overlap().rows == Flags{true, true, true});
  options.context = 7;
  const Flags packed = overlap().rows;
  CHECK(std::ranges::count(packed, true) == Approx(512 / 6 + 2).margin(1));
  CHECK((!packed.front() && packed.back()));

  options = files.pairs("seen\tnew\t\nnew\tseen\tnewer\n");
  CHECK(overlap().rows == Flags{false, true, false});
  CHECK(overlap().sources == Flags{true, false});
}

TEST_CASE("a split's hash follows its text alone") {
  Files files;
  DataOptions options = files.pairs("ab\tcd\te\n");
  const std::string hash = load_split(options, bytes(), nullptr).hash;
  options.context = 5;
  CHECK(load_split(options, bytes_with_one_special(), nullptr).hash == hash);
  CHECK(load_split(files.pairs("a\tcd\te\n"), bytes(), nullptr).hash != hash);
  CHECK(load_split(files.pairs("ab\tc\tde\n"), bytes(), nullptr).hash != hash);
}

TEST_CASE("validation files merge a source's references, and evaluation keeps rows apart") {
  Files files;
  DataOptions options = files.pairs("b\tx\ty\na\tz\t\nb\tw\t\n");
  const Split split = load_split(options, bytes(), files.notice);
  REQUIRE(split.pairs.size() == 3);
  CHECK(split.pairs[0].targets == Texts{"x", "y"});
  CHECK(split.pairs[1].source == "a");
  options.valid = options.files;
  options.valid_share = 0.5;
  const Dataset data = files.load(options);
  CHECK(data.train->size() == 4);
  REQUIRE(data.valid.pairs.size() == 2);
  CHECK(data.valid.pairs[0].targets == Texts{"x", "y", "w"});
}

TEST_CASE("the fingerprint sees one changed letter") {
  Files files;
  const std::string before = files.load(files.documents({"abc", "def"})).fingerprint;
  CHECK(files.load(files.documents({"abc", "def"})).fingerprint == before);
  CHECK(files.load(files.documents({"abc", "deg"})).fingerprint != before);
}

TEST_CASE("with no files there is the built-in task") {
  Files files;
  const Dataset data = files.load({.context = 1024, .valid_limit = 20});
  CHECK(data.conditional);
  CHECK(data.train->size() == 100'000);
  REQUIRE(data.valid.pairs.size() == 20);
  CHECK(data.valid.rows->at(0).tokens ==
        pair_row(data.valid.pairs[0].source, data.valid.pairs[0].targets[0]));
  CHECK(load_split({.valid_limit = 5}, bytes(), files.notice).pairs.size() == 5);
}
