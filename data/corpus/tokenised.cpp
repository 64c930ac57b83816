#include "data/corpus/tokenised.h"

#include <algorithm>
#include <set>

#include "data/corpus/shard.h"
#include "data/corpus/shard_folder.h"
#include "data/corpus/split.h"
#include "data/io/stable_hash.h"
#include "data/task/word_problems.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr int64_t kBuiltInProblems = 100'000, kProblemsForTokenizer = 5'000;

class HeldOutEncoder {
 public:
  HeldOutEncoder(const Tokenizer& tokenizer, bool pairs) : pairs_(pairs), encoder_(tokenizer, pairs) {}

  void add(Record record) {
    if (pairs_) made_.pairs.push_back(record);
    for (const std::string& target : record.targets) made_.hash = hash_after(made_.hash, target);
    encoder_.add(std::move(record));
  }

  HeldOut finish() {
    made_.shards = encoder_.finish();
    return std::move(made_);
  }

 private:
  bool pairs_;
  Encoder encoder_;
  HeldOut made_;
};

std::vector<Record> built_in_problems(ProblemSet set, int64_t count) {
  std::vector<Record> records(count);
#pragma omp parallel for
  for (int64_t index = 0; index < count; ++index) {
    WordProblem problem = word_problem(set, index);
    records[index] = {std::move(problem.question), {std::move(problem.program)}};
  }
  return records;
}

Tokenised tokenise_built_in(const DataOptions& options, std::optional<Tokenizer> tokenizer) {
  std::vector<Record> problems = built_in_problems(ProblemSet::kTrain, kBuiltInProblems);
  if (!tokenizer) {
    std::vector<std::string> texts;
    for (const Record& problem : std::span(problems).first(kProblemsForTokenizer))
      texts.insert(texts.end(), {problem.source, problem.targets[0]});
    tokenizer = Tokenizer::train(texts, options.vocabulary);
  }
  Encoder train(*tokenizer, true);
  for (Record& problem : problems) train.add(std::move(problem));
  return {*tokenizer, train.finish(),
          tokenise_records(built_in_problems(ProblemSet::kValid, options.valid_limit), *tokenizer)};
}

Tokenised tokenise_files(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                         const TrainedTexts& inherited, const Notice& notice) {
  SplitReader reader(options, tokenizer, inherited, notice);
  Encoder train(reader.tokenizer(), holds_pairs(options));
  HeldOutEncoder valid(reader.tokenizer(), holds_pairs(options));
  int64_t trained = 0, held = 0;
  reader.read([&](Record record) { ++trained, train.add(std::move(record)); },
              [&](Record record) { ++held, valid.add(std::move(record)); });
  if (notice && options.valid.empty() && options.valid_share > 0)
    notice(concat("records kept out for validation, of ", trained + held, ": ", held));
  return {reader.tokenizer(), train.finish(), valid.finish(), reader.has_valid_files()};
}

std::optional<ShardFolder> as_shard_folder(const std::vector<std::string>& files,
                                           const std::optional<Tokenizer>& tokenizer) {
  const auto found = std::ranges::find_if(files, is_shard_folder);
  if (found == files.end()) return std::nullopt;
  if (files.size() > 1) throw InputError(concat(*found, ": a shard folder cannot be mixed with other data"));
  ShardFolder folder = open_shard_folder(*found);
  if (tokenizer && tokenizer->json() != folder.tokenizer.json()) {
    throw InputError(concat(
        *found, ": its tokenizer is not the model's; run dlm data with --tokenizer and the model's folder"));
  }
  if (tokenizer && folder.pairs && !tokenizer->has_template_of(folder.tokenizer)) {
    throw InputError(concat(*found,
                            ": its pairs and the model differ in their chat template; convert the model with "
                            "--steps 0, and run dlm data with --tokenizer and that run's folder"));
  }
  if (tokenizer) folder.tokenizer = *tokenizer;
  return folder;
}

// A shard folder's held-out part, less the inherited texts.
HeldOut held_out_part(ShardFolder& folder, const TrainedTexts& inherited) {
  verify(folder.valid);
  const Tokenizer& tokenizer = folder.tokenizer;
  if (folder.pairs) {
    std::erase_if(folder.valid_pairs, [&](const Record& pair) {
      const uint64_t source = prefix_hashes(tokenizer.encode_source(pair)).back();
      return inherited.has_source(source) || std::ranges::any_of(pair.targets, [&](const auto& target) {
               return inherited.has_row(source, prefix_hashes(tokenizer.encode_answer(target)).back());
             });
    });
    return tokenise_records(std::move(folder.valid_pairs), tokenizer);
  }
  HeldOut part{std::move(folder.valid)};
  Encoder unseen(tokenizer, false);
  for (const Shard& shard : part.shards) {
    for (int64_t text = 0; text < shard.texts(); ++text) {
      const std::vector<Token> tokens = shard.bare_text(text, tokenizer.special());
      if (!inherited.empty() && inherited.has_row(0, prefix_hashes(tokens).front())) continue;
      part.hash = hash_after(part.hash, tokenizer.decode(tokens, false));  // as stored runs hashed it
      if (!inherited.empty()) unseen.add_encoded({}, tokens);
    }
  }
  if (!inherited.empty()) part.shards = unseen.finish();
  return part;
}

HeldOut tokenise_held_out(const std::vector<std::string>& paths, SplitName preferred,
                          const ReadOptions& options, const Tokenizer& tokenizer, const Notice& notice) {
  if (std::optional<ShardFolder> folder = as_shard_folder(paths, tokenizer)) {
    if (notice && !folder->valid.empty()) notice(concat(paths[0], ": using its held-out part"));
    if (folder->valid.empty() && folder->pairs)
      throw InputError(concat(paths[0], ": it has no held-out pairs; give the file that it was made from"));
    if (folder->valid.empty()) folder->valid = folder->train;
    return held_out_part(*folder, {});
  }
  HeldOutEncoder encoder(tokenizer, !options.source.empty());
  read_files(held_out_files(paths, preferred, notice), options, notice,
             [&](Record record) { encoder.add(std::move(record)); });
  return encoder.finish();
}

}  // namespace

HeldOut tokenise_records(std::vector<Record> records, const Tokenizer& tokenizer) {
  HeldOutEncoder encoder(tokenizer, !records.empty() && !records[0].source.empty());
  for (Record& record : records) encoder.add(std::move(record));
  return encoder.finish();
}

void add_swapped_pairs(Tokenised& data) {
  if (data.tokenizer.has_template())
    throw InputError("data.both_ways cannot swap the turns of a chat model's pairs");
  const SpecialTokens special = data.tokenizer.special();
  std::set<std::vector<Token>> held_out;
  for (const Record& pair : data.valid.pairs) held_out.insert(data.tokenizer.encode(pair.source));
  Encoder swapped(data.tokenizer, true);
  for (const Shard& shard : data.train) {
    for (int64_t text = 0; text < shard.texts(); text += 2) {
      const std::vector<Token> source = shard.bare_text(text, special),
                               target = shard.bare_text(text + 1, special);
      const bool has_turns = std::ranges::count(source, special.separator) > 0;
      if (!has_turns && !held_out.contains(target)) swapped.add_encoded(target, source);
    }
  }
  std::ranges::move(swapped.finish(), std::back_inserter(data.train));
}

bool holds_pairs(const DataOptions& options) {
  if (options.files.empty()) return true;
  return is_shard_folder(options.files[0]) ? shards_hold_pairs(options.files[0])
                                           : !options.read.source.empty();
}

Tokenised tokenise(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                   const TrainedTexts& inherited, const Notice& notice) {
  Tokenised data;
  if (std::optional<ShardFolder> folder = as_shard_folder(options.files, tokenizer)) {
    if (!options.tokenizer.empty() && !tokenizer && notice)
      notice(concat(options.files[0], ": using its own tokenizer"));
    data = {folder->tokenizer, folder->train,
            options.valid.empty() ? held_out_part(*folder, inherited) : HeldOut()};
    data.named_shards = data.train.size();
  } else {
    const auto given =
        tokenizer || options.tokenizer.empty() ? tokenizer : Tokenizer::load(options.tokenizer);
    data = options.files.empty() ? tokenise_built_in(options, given)
                                 : tokenise_files(options, given, inherited, notice);
  }
  if (!options.valid.empty()) data.valid = tokenise_validation(options, data.tokenizer, notice);
  if (!options.valid.empty() && data.valid.pairs.empty() == holds_pairs(options)) {
    throw InputError(concat(options.valid[0],
                            holds_pairs(options)
                                ? ": training is on pairs, so choose its columns with --source and --target"
                                : ": it holds pairs, and training is on plain text"));
  }
  if (options.both_ways && holds_pairs(options)) add_swapped_pairs(data);
  return data;
}

HeldOut tokenise_validation(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice) {
  return tokenise_held_out(options.valid, SplitName::kValid, options.read, tokenizer, notice);
}

HeldOut tokenise_test(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice) {
  return options.files.empty()
             ? tokenise_records(built_in_problems(ProblemSet::kTest, options.valid_limit), tokenizer)
             : tokenise_held_out(options.files, SplitName::kTest, options.read, tokenizer, notice);
}

}  // namespace dlm
