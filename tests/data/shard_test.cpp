#include <omp.h>

#include <fstream>
#include <set>

#include "data/corpus/shard_folder.h"
#include "tests/data/small_corpora.h"

using namespace dlm;
using namespace dlm::small_corpora;

namespace {

// Lays out a shard as docs/data.md describes it. Unwritten tokens are zeros, and take no disk.
void write_sparse_shard(const std::string& path, int64_t tokens, const std::vector<int64_t>& ends,
                        const Tokens& last) {
  std::ofstream file(path, std::ios::binary);
  const auto put = [&](auto value) { file.write(reinterpret_cast<const char*>(&value), sizeof value); };
  file << "DLMSHARD";
  for (const int32_t field : {1, bytes().size(), 0, 0}) put(field);
  file.seekp(24 + 2 * (tokens - std::ssize(last)));
  for (const Token token : last) put(static_cast<uint16_t>(token));
  file.seekp(24 + (2 * tokens + 7) / 8 * 8);
  for (const int64_t end : ends) put(end);
  for (const int64_t field : {tokens, static_cast<int64_t>(ends.size()), int64_t{0}}) put(field);
  REQUIRE(file.flush());
}

}  // namespace

TEST_CASE("a shard folder gives the rows of its files, at any context and thread count") {
  Files files;
  const Texts words = random_words(4000, 4);
  std::string table;
  for (size_t i = 0; i < words.size(); ++i) table += words[i / 2] + "\t" + words[i] + "\t\n";
  const bool pairs = GENERATE(false, true);
  DataOptions options = pairs ? files.pairs(table) : files.documents(words);
  options.valid_share = 0.05;
  options.vocabulary = 300;
  const int threads = omp_get_max_threads();
  omp_set_num_threads(3);
  write_shard_folder(options, files.folder / "shards", files.notice, [](const ShardProgress&) {});
  omp_set_num_threads(1);
  std::set<std::string> fingerprints;
  for (const int context : {16, 128}) {
    options.context = context;
    options.pack = context == 128;
    const Dataset direct = load_dataset(options, {}, files.notice);
    const Dataset mapped = load_dataset(
        {.files = {files.folder / "shards"}, .context = context, .pack = options.pack}, {}, files.notice);
    CHECK(mapped.tokenizer.json() == direct.tokenizer.json());
    CHECK(mapped.conditional == pairs);
    CHECK(all_rows(*mapped.train) == all_rows(*direct.train));
    CHECK(all_rows(*mapped.valid.rows) == all_rows(*direct.valid.rows));
    REQUIRE(mapped.valid.pairs.size() == direct.valid.pairs.size());
    if (pairs) CHECK(mapped.valid.pairs.at(0).targets == direct.valid.pairs.at(0).targets);
    CHECK(mapped.valid.hash == direct.valid.hash);
    CHECK(mapped.fingerprint == direct.fingerprint);
    fingerprints.insert(mapped.fingerprint);
  }
  omp_set_num_threads(threads);
  CHECK(fingerprints.size() == 2);
  CHECK_THROWS_WITH(files.load({.files = {files.folder / "shards"}}),
                    Mentions("its tokenizer is not the model's"));
}

TEST_CASE("shards work past 2^32 tokens, in one file and across two") {
  Files files;
  if (GENERATE(false, true)) files.tokenizer = bytes_with_one_special();
  const Token begin = files.tokenizer.special().begin, end = files.tokenizer.special().end;
  const Tokens text = bytes().encode("the last one") + Tokens{end};
  const Tokens stored = begin == end ? text : Tokens{begin} + text;
  const int64_t tokens = (int64_t{1} << 32) + 1001;
  write_sparse_shard(files.folder / "a.shard", tokens, {tokens - std::ssize(stored), tokens}, stored);
  files.folder.write("tokenizer.json", files.tokenizer.json());
  files.folder.write("shards.json",
                     R"({"version": 1, "pairs": false, "train": ["a.shard", "a.shard"], "valid": []})");

  const Dataset documents = files.load({.files = {files.folder / ""}, .context = 64});
  CHECK(documents.train->at(documents.train->size() - 1).tokens == Tokens{begin} + text);

  const Dataset packed = files.load({.files = {files.folder / ""}, .context = 2, .pack = true});
  const int64_t rows = 2 * tokens - (begin != end);
  REQUIRE(packed.train->size() == rows);
  CHECK(packed.train->at(rows - 1).tokens == bytes().encode("e") + Tokens{end});
  CHECK(packed.train->at(rows - tokens).tokens == Tokens{end, 0});
}

TEST_CASE("a damaged shard is refused or stays within its vocabulary") {
  std::string whole;
  ShardWriter writer(GENERATE(300, 70'000), false, [&](std::string_view part) { whole += part; });
  writer.add(Tokens{1, 2, 299});
  writer.add(Tokens{4, 5});
  writer.finish();
  const auto tokens_of = [](std::string_view file) {
    const Shard shard({nullptr, file}, "x.shard");
    Tokens tokens;
    for (int64_t text = 0; text < shard.texts(); ++text)
      shard.read(shard.start(text), shard.length(text), tokens);
    for (const Token token : tokens) CHECK((token >= 0 && token < shard.vocabulary()));
    return tokens;
  };
  CHECK(tokens_of(whole) == Tokens{1, 2, 299, 4, 5});
  for (size_t at = 0; at < whole.size(); ++at) {
    CHECK_THROWS_AS(tokens_of(whole.substr(0, at)), InputError);
    std::string damaged = whole;
    damaged[at] = '\xFF';
    try {
      const Tokens tokens = tokens_of(damaged);
      CHECK(tokens.size() == 5);
    } catch (const InputError& error) {
      CHECK_THAT(error.what(), Mentions("x.shard"));
    }
  }
  whole[8] = 2;
  CHECK_THROWS_WITH(tokens_of(whole), Mentions("shard format 2; this program reads format 1"));
}

TEST_CASE("a damaged manifest is refused by name") {
  Files files;
  files.folder.write("tokenizer.json", bytes().json());
  const auto open = [&](const std::string& manifest) {
    files.folder.write("shards.json", manifest);
    return open_shard_folder(files.folder / "");
  };
  CHECK_THROWS_WITH(open("{"), Mentions("shards.json: byte"));
  CHECK_THROWS_WITH(open(R"({"version": 2})"), Mentions("format 2"));
  CHECK_THROWS_WITH(open(R"({"version": 1, "pairs": 3})"), Mentions("a boolean pairs"));
  CHECK_THROWS_WITH(open(R"({"version": 1, "pairs": true, "train": ["../x"], "valid": []})"),
                    Mentions("not a file of this folder"));
  CHECK_THROWS_WITH(open(R"({"version": 1, "pairs": true, "train": ["gone"], "valid": []})"),
                    Mentions("gone: cannot read"));
}
