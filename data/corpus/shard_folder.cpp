#include "data/corpus/shard_folder.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "data/corpus/rows.h"
#include "data/corpus/shard.h"
#include "data/corpus/split.h"
#include "data/io/json.h"
#include "data/io/new_folder.h"
#include "engine/error.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr JsonLimits kManifestLimits{.mebibytes = 16, .nesting = 4, .values = 100'000};
constexpr const char *kTokenizer = "tokenizer.json", *kValidPairs = "valid.jsonl";

struct Manifest {
  bool pairs = false;
  std::vector<std::string> train, valid;
};

Manifest read_manifest(const std::string& path) {
  const Json json = read_json_object(path, kManifestLimits);
  try {
    if (json.at("version") != kVersion) {
      throw InputError(
          concat(path, ": format ", json.at("version").dump(), "; this program reads format ", kVersion));
    }
    return {json.at("pairs").get<bool>(), json.at("train").get<std::vector<std::string>>(),
            json.at("valid").get<std::vector<std::string>>()};
  } catch (const Json::exception&) {
    throw InputError(
        concat(path, ": it must give a version, a boolean pairs, and lists of file names train and valid"));
  }
}

std::vector<Shard> open_shards(const fs::path& folder, const std::vector<std::string>& names,
                               const ShardFolder& opened) {
  std::vector<Shard> shards;
  for (const std::string& name : names) {
    if (name.find('/') != std::string::npos) {
      throw InputError(
          concat((folder / kShardManifest).string(), ": \"", name, "\" is not a file of this folder"));
    }
    const Shard& shard = shards.emplace_back(map_file(folder / name), folder / name, true);
    if (shard.vocabulary() != opened.tokenizer.size() || shard.holds_pairs() != opened.pairs) {
      throw InputError(concat(shard.name(), ": it was made with another tokenizer or for another folder"));
    }
  }
  return shards;
}

std::vector<std::string> file_names(const Encoder& encoder) {
  std::vector<std::string> names;
  for (const std::string& path : encoder.files()) names.push_back(fs::path(path).filename());
  return names;
}

}  // namespace

bool is_shard_folder(const std::string& path) { return is_present(fs::path(path) / kShardManifest); }

bool shards_hold_pairs(const std::string& folder) {
  return read_manifest(fs::path(folder) / kShardManifest).pairs;
}

ShardFolder open_shard_folder(const std::string& folder) {
  const fs::path root = folder;
  const Manifest manifest = read_manifest(root / kShardManifest);
  ShardFolder opened{
      Tokenizer::parse(read_file(root / kTokenizer), root / kTokenizer).with_published_in(root),
      manifest.pairs};
  opened.train = open_shards(root, manifest.train, opened);
  opened.valid = open_shards(root, manifest.valid, opened);
  if (opened.pairs && !opened.valid.empty()) opened.valid_pairs = read_json_lines(root / kValidPairs);
  return opened;
}

ShardSummary write_shard_folder(const DataOptions& options, const std::string& folder, const Notice& notice,
                                const std::function<void(const ShardProgress&)>& progress) {
  const bool pairs = !options.read.source.empty();
  for (const std::string& path : options.files) {
    if (is_shard_folder(path)) throw InputError(concat(path, ": it is already tokenised"));
  }
  std::optional<Tokenizer> given;
  if (!options.tokenizer.empty()) given = Tokenizer::load(options.tokenizer);
  NewFolder output(folder, "a set of shards");
  const std::vector<DataFile> valid_files = options.valid.empty()
                                                ? std::vector<DataFile>()
                                                : held_out_files(options.valid, SplitName::kValid, notice);

  ShardProgress state;
  const TrainedTexts inherited;
  SplitReader reader(options, given, inherited, notice, [&] {
    ++state.records;
    progress(state);
  });
  const Tokenizer& tokenizer = reader.tokenizer();

  Encoder train(tokenizer, pairs, output / "train"), valid(tokenizer, pairs, output / "valid");
  AtomicFile valid_pairs(output / kValidPairs);
  const auto hold_out = [&](Record record) {
    if (pairs) valid_pairs.write(json_line(record) + '\n');
    valid.add(std::move(record));
  };
  if (!valid_files.empty()) read_files(valid_files, options.read, notice, hold_out);
  state = {.tokenising = true, .total_records = state.records};
  const auto keep = [&](Record record) {
    train.add(std::move(record));
    ++state.records;
    state.tokens = train.tokens() + valid.tokens();
    progress(state);
  };
  reader.read(keep, hold_out);
  train.finish();
  valid.finish();
  if (tokenizer.unknown() != kNoToken) {
    const Shard first(map_file(train.files().at(0)), train.files()[0]);
    expect_known(*rows_of({first}, tokenizer, options, true), tokenizer, nullptr, options.files[0]);
  }
  if (pairs) valid_pairs.commit();
  write_file(output / kTokenizer, tokenizer.json());
  tokenizer.save_published_in(folder);
  // Written last: a folder that has a manifest is whole.
  const Json manifest{
      {"version", kVersion}, {"pairs", pairs}, {"train", file_names(train)}, {"valid", file_names(valid)}};
  write_file(output / kShardManifest, manifest.dump(2) + '\n');
  output.finish();
  return {train.items(),
          train.tokens(),
          valid.items(),
          valid.tokens(),
          static_cast<int64_t>(train.files().size() + valid.files().size()),
          tokenizer.size()};
}

}  // namespace dlm
