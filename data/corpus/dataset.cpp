#include "data/corpus/dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "data/corpus/rows.h"
#include "data/corpus/tokenised.h"
#include "data/io/stable_hash.h"
#include "data/readers/text_stream.h"
#include "engine/error.h"

namespace dlm {
namespace {

// Fills `split.pairs`, and returns the place there of each pair that the shards hold.
std::vector<int64_t> list_pairs(std::vector<Record> records, bool merges_sources, Split& split) {
  std::vector<int64_t> places;
  std::unordered_map<std::string, int64_t> known;
  for (Record& record : records) {
    int64_t place = std::ssize(split.pairs);
    if (merges_sources) place = known.try_emplace(record.source, place).first->second;
    if (place == std::ssize(split.pairs))
      split.pairs.push_back({std::move(record.source), {}, std::move(record.turns)});
    places.insert(places.end(), record.targets.size(), place);
    std::ranges::move(record.targets, std::back_inserter(split.pairs[place].targets));
  }
  return places;
}

Split held_out_rows(HeldOut text, bool is_validation, const DataOptions& options, const Tokenizer& tokenizer,
                    const Notice& notice) {
  const SpecialTokens special = tokenizer.special();
  const std::shared_ptr<const Rows> rows = rows_of(std::move(text.shards), tokenizer, options, false);
  rows->report(is_validation ? "validation" : "evaluation", notice);
  Split split{.rows = rows, .cuts = rows->cuts()};
  const std::vector<int64_t> places = list_pairs(std::move(text.pairs), is_validation, split);
  split.records = places.empty() ? rows->items() : std::ssize(split.pairs);
  for (const Record& pair : split.pairs) {
    text.hash = hash_after(text.hash + pair.targets.size(), pair.source);
    split.source_hashes.push_back(prefix_hashes(tokenizer.encode_source(pair)).back());
  }
  split.hash = fmt::format("{:016x}", text.hash);

  int64_t item = -1;
  std::vector<uint64_t> hashes;  // of its target or document
  const auto read = [&](const Shard& shard, int64_t number) {
    const std::vector<Token> tokens = shard.bare_text(number, special);
    split.cuts.unknown_tokens += std::ranges::count(tokens, tokenizer.unknown());
    hashes = prefix_hashes(tokens);
  };
  rows->visit([&](const Passage& passage) {
    const bool is_pair = !places.empty();
    if (std::exchange(item, passage.item) != passage.item) read(*passage.shard, passage.text);
    if (is_pair) read(*passage.shard, passage.text + 1);
    const int64_t record = is_pair ? places.at(item) : item, last = std::ssize(hashes) - 1;
    if (passage.row == std::ssize(split.record_of_row)) split.record_of_row.push_back(record);
    split.texts.push_back({passage.row, is_pair ? split.source_hashes[record] : 0,
                           hashes[is_pair ? last : std::min(last, passage.first / kHashedPiece)]});
  });
  return split;
}

}  // namespace

std::string fingerprint_of(const Tokenised& data, const DataOptions& options) {
  const SpecialTokens special = data.tokenizer.frame(!data.train.empty() && data.train[0].holds_pairs());
  std::string facts =
      fmt::format("{} {} {} {} {} {} {} {}", options.context, options.source_length, options.target_length,
                  options.pack, options.drop_long, special.begin, special.separator, special.end);
  for (const Shard& shard : data.train)
    facts += concat(" ", shard.texts(), " ", shard.tokens(), " ", shard.checksum());
  return fmt::format("{:016x}", stable_hash(facts));
}

Split validation_rows(HeldOut valid, const DataOptions& options, const Tokenizer& tokenizer,
                      const Notice& notice) {
  return held_out_rows(std::move(valid), true, options, tokenizer, notice);
}

Dataset cut_into_rows(Tokenised data, const DataOptions& options, const Notice& notice) {
  const std::shared_ptr<const Rows> rows = rows_of(data.train, data.tokenizer, options, true);
  rows->report("training", notice);
  if (rows->size() == 0) {
    throw InputError(concat(options.files.empty() ? "the built-in task" : options.files[0],
                            ": no training row fits; raise data.context or the length limits"));
  }
  return {.tokenizer = data.tokenizer,
          .train = rows,
          .valid = validation_rows(std::move(data.valid), options, data.tokenizer, notice),
          .conditional = data.train[0].holds_pairs(),
          .fingerprint = fingerprint_of(data, options),
          .cuts = rows->cuts()};
}

Dataset load_dataset(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                     const Notice& notice) {
  return cut_into_rows(tokenise(options, tokenizer, {}, notice), options, notice);
}

Split load_split(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice) {
  Split split = held_out_rows(tokenise_test(options, tokenizer, notice), false, options, tokenizer, notice);
  if (!options.files.empty()) expect_known(*split.rows, tokenizer, nullptr, options.files[0]);
  return split;
}

void expect_known(const Corpus& rows, const Tokenizer& tokenizer, const EmbeddingTable* table,
                  const std::string& name) {
  constexpr int64_t kSampledRows = 4096, kMostPercent = 20;
  const SpecialTokens special = tokenizer.special();
  const Token unknown = tokenizer.unknown();
  const int64_t sampled = std::min(rows.size(), unknown == kNoToken && table == nullptr ? 0 : kSampledRows);
  int64_t tokens = 0, unspelt = 0, without_row = 0;
  for (int64_t i = 0; i < sampled; ++i) {
    for (const Token token : rows.at(i * rows.size() / sampled).tokens) {
      if (token == special.begin || token == special.separator || token == special.end) continue;
      tokens += 1;
      unspelt += token == unknown;
      without_row +=
          token != unknown && table != nullptr && !std::ranges::binary_search(table->tokens, token);
    }
  }
  if (100 * (unspelt + without_row) <= kMostPercent * tokens) return;
  throw InputError(
      fmt::format("{}: {:.0f}% of its tokens are unknown to the {}, and at most {}% may be; use one that was "
                  "made for such text",
                  name, 100.0 * static_cast<double>(unspelt + without_row) / static_cast<double>(tokens),
                  unspelt >= without_row ? "tokenizer" : "table of embeddings", kMostPercent));
}

std::vector<Token> encode_prompt(const std::string& text, bool conditional, const DataOptions& options,
                                 const Tokenizer& tokenizer, const Notice& notice) {
  // A source is as in training. Text to be continued keeps its spaces, and is cut at the front.
  std::vector<Token> tokens = tokenizer.encode(conditional ? field_text(text) : text);
  const auto length = static_cast<int64_t>(tokens.size());
  const int64_t most =
      conditional ? longest_source(options) : options.context - 1 - std::max(options.context / 4, 1);
  if (length > most) {
    if (notice)
      notice(
          concat("a prompt of ", length, " tokens was cut to its ", conditional ? "first " : "last ", most));
    const auto first_cut = tokens.begin() + (conditional ? most : 0);
    tokens.erase(first_cut, first_cut + (length - most));
  }
  tokens.insert(tokens.begin(), tokenizer.special().begin);
  if (conditional) tokens.push_back(tokenizer.special().separator);
  return tokens;
}

}  // namespace dlm
