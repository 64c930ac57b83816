#include "data/corpus/kept_rows.h"

#include <fmt/format.h>

#include <cstdio>

#include "data/corpus/shard_folder.h"
#include "data/io/json.h"
#include "data/io/stable_hash.h"

namespace dlm {
namespace {

constexpr int kVersion = 1;
constexpr const char *kManifest = "rows.json", *kPairs = "held_out.jsonl", *kTrain = "rows",
                     *kValid = "held_out";

// Hands over each field with its name in the file.
void for_each_field(auto& manifest, const auto& take) {
  take("has_training", manifest.has_training);
  take("names_shards", manifest.names_shards);
  take("train_shards", manifest.train_shards);
  take("valid_shards", manifest.valid_shards);
  take("fingerprint", manifest.fingerprint);
  take("valid_hash", manifest.valid_hash);
  take("valid_seal", manifest.valid_seal);
  take("sources_cut", manifest.cuts.sources);
  take("targets_cut", manifest.cuts.targets);
  take("records_dropped", manifest.cuts.dropped);
  take("tokens_dropped", manifest.cuts.dropped_tokens);
}

}  // namespace

KeptRows::KeptRows(std::string folder) : folder_(std::move(folder)), exist_(is_present(path(kManifest))) {
  if (!exist_) return;
  const nlohmann::json json =
      read_json_object(path(kManifest), {.mebibytes = 1, .nesting = 4, .values = 1000});
  try {
    if (json.at("version") != kVersion)
      throw InputError(concat(path(kManifest), ": this dlm reads format ", kVersion,
                              " only; a newer one may read this file"));
    for_each_field(manifest_, [&](const char* name, auto& field) { json.at(name).get_to(field); });
  } catch (const nlohmann::json::exception&) {
    throw InputError(path(kManifest) + ": damaged; copy it again");
  }
}

void KeptRows::write_manifest() const {
  nlohmann::json json{{"version", kVersion}};
  for_each_field(manifest_, [&](const char* name, const auto& field) { json[name] = field; });
  write_file(path(kManifest), json.dump(2) + '\n');
}

std::string KeptRows::shard_path(const char* stem, int64_t number) const {
  return fmt::format("{}-{:05}.shard", path(stem), number);
}

std::vector<Shard> KeptRows::shards(const char* stem, int64_t count) const {
  std::vector<Shard> opened;
  opened.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    opened.emplace_back(map_file(shard_path(stem, i)), shard_path(stem, i), true);
  return opened;
}

uint64_t KeptRows::seal_of(std::span<const Shard> valid) const {
  uint64_t seal = stable_hash(map_file(path(kPairs)).bytes);
  for (const Shard& shard : valid) seal = scramble(seal + shard.checksum());
  return seal;
}

HeldOut KeptRows::held_out() const {
  std::vector<Shard> valid = shards(kValid, manifest_.valid_shards);
  verify(valid);
  if (seal_of(valid) != manifest_.valid_seal)
    throw InputError(concat(path(kValid), "*: not the rows that this run held out; copy them again"));
  return {std::move(valid), read_json_lines(path(kPairs)), manifest_.valid_hash};
}

Tokenised KeptRows::all(const DataOptions& options, const Tokenizer& tokenizer) const {
  Tokenised data{tokenizer, {}, held_out()};
  if (!have_training()) return data;
  const std::string& origin = manifest_.names_shards && !options.files.empty() ? options.files[0] : folder_;
  if (manifest_.names_shards && !is_shard_folder(origin))
    throw InputError(origin +
                     ": the run's shard folder is not here; put its new path in data.files of recipe.toml");
  if (manifest_.names_shards) data.train = open_shard_folder(origin).train;
  data.named_shards = data.train.size();
  std::ranges::move(shards(kTrain, manifest_.train_shards), std::back_inserter(data.train));
  if (fingerprint_of(data, options) != manifest_.fingerprint)
    throw InputError(origin + ": the data is not what this run started with: it has other shards");
  return data;
}

void KeptRows::write(const Tokenised& data, const Dataset& rows, bool with_training) {
  const auto own = std::span(data.train).subspan(with_training ? data.named_shards : data.train.size());
  for (int64_t i = 0; i < std::ssize(own); ++i) own[i].save(shard_path(kTrain, i));
  const std::vector<Shard>& valid = data.valid.shards;
  for (int64_t i = 0; i < std::ssize(valid); ++i) valid[i].save(shard_path(kValid, i));
  std::string lines;
  for (const Record& pair : data.valid.pairs) lines += json_line(pair) + '\n';
  write_file(path(kPairs), lines);
  manifest_ = {with_training,    data.named_shards > 0, std::ssize(own), std::ssize(valid),
               rows.fingerprint, data.valid.hash,       seal_of(valid),  rows.cuts};
  write_manifest();
  exist_ = true;
}

void KeptRows::drop_training() {
  if (std::exchange(manifest_.has_training, false)) write_manifest();
  for (int64_t i = 0; i < manifest_.train_shards; ++i) std::remove(shard_path(kTrain, i).c_str());
}

int64_t KeptRows::bytes_for(const Tokenised& data) {
  int64_t bytes = 0;
  for (const Shard& shard : std::span(data.train).subspan(data.named_shards)) bytes += shard.bytes();
  for (const Shard& shard : data.valid.shards) bytes += shard.bytes();
  for (const Record& pair : data.valid.pairs) bytes += std::ssize(json_line(pair));
  return bytes;
}

}  // namespace dlm
