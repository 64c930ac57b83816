#include "data/corpus/trained_texts.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "data/io/stable_hash.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kBlockKeys = size_t{1} << 20;

// A block of no keys stands for texts that are unknown, and one of this key alone for no text at all.
constexpr uint64_t kNoText[]{0};

struct BlockHeader {
  uint32_t keys, checksum;
};

uint64_t source_key(uint64_t source) { return scramble(source + 1); }
uint64_t pair_key(uint64_t source, uint64_t target) { return scramble(source_key(source) + target); }

uint32_t checksum_of(std::span<const uint64_t> keys) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(keys.data()), keys.size_bytes());
}

void write_block(std::span<const uint64_t> keys, const TrainedTexts::Write& write) {
  const BlockHeader header{static_cast<uint32_t>(keys.size()), checksum_of(keys)};
  write({reinterpret_cast<const char*>(&header), sizeof header});
  if (!keys.empty()) write({reinterpret_cast<const char*>(keys.data()), keys.size_bytes()});
}

}  // namespace

std::vector<uint64_t> prefix_hashes(std::span<const Token> text) {
  std::vector<uint64_t> hashes;
  uint64_t hash = 0x9E3779B97F4A7C15;
  for (size_t i = 0; i < text.size(); ++i) {
    if (i > 0 && i % kHashedPiece == 0) hashes.push_back(scramble(hash));
    hash = (hash ^ hash >> 32 ^ static_cast<uint32_t>(text[i])) * 0xBF58476D1CE4E5B9;
  }
  hashes.push_back(scramble(hash));
  return hashes;
}

void TrainedTexts::write_hashes(std::span<const Shard> shards, SpecialTokens special, const Write& write) {
  std::vector<uint64_t> keys;
  const auto flush = [&] {
    std::ranges::sort(keys);
    keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
    if (!keys.empty()) write_block(keys, write);
    keys.clear();
  };
  for (const Shard& shard : shards) {
    for (int64_t text = 0, released = 0; text < shard.texts(); ++text) {
      if ((shard.start(text) - released) * sizeof(Token) > Shard::kPassBytes) {
        shard.release();
        released = shard.start(text);
      }
      const std::vector<uint64_t> hashes = prefix_hashes(shard.bare_text(text, special));
      if (shard.holds_pairs()) {
        const uint64_t target = prefix_hashes(shard.bare_text(++text, special)).back();
        keys.insert(keys.end(), {source_key(hashes.back()), pair_key(hashes.back(), target)});
      } else {
        keys.insert(keys.end(), hashes.begin(), hashes.end());
      }
      if (keys.size() >= kBlockKeys) flush();
    }
    shard.release();
  }
  if (shards.empty()) write_block(kNoText, write);
  flush();
}

void TrainedTexts::write_unknown(const Write& write) { write_block({}, write); }

void TrainedTexts::add(MappedFile file, const std::string& name) {
  const auto damaged = [&] { return InputError(name + ": damaged; copy it again"); };
  if (file.bytes.empty() || file.bytes.size() % sizeof(uint64_t) != 0) throw damaged();
  std::span rest(reinterpret_cast<const uint64_t*>(file.bytes.data()), file.bytes.size() / sizeof(uint64_t));
  while (!rest.empty()) {
    BlockHeader header{};
    std::memcpy(&header, rest.data(), sizeof header);
    if (header.keys >= rest.size() || checksum_of(rest.subspan(1, header.keys)) != header.checksum)
      throw damaged();
    if (header.keys == 0) add_unknown();
    if (header.keys > 0 && rest[header.keys] != kNoText[0]) blocks_.push_back(rest.subspan(1, header.keys));
    rest = rest.subspan(1 + header.keys);
  }
  files_.push_back(std::move(file));
}

void TrainedTexts::save(const std::string& path) const {
  AtomicFile file(path);
  const Write write = [&](std::string_view bytes) { file.write(bytes); };
  if (!complete_) write_unknown(write);
  if (blocks_.empty()) write_block(kNoText, write);
  for (const std::span<const uint64_t> block : blocks_) write_block(block, write);
  file.commit();
}

bool TrainedTexts::has(uint64_t key) const {
  return std::ranges::any_of(blocks_, [key](auto block) { return std::ranges::binary_search(block, key); });
}

// A run on plain text may start one on pairs, or the reverse, so a document counts as either side of a pair.
bool TrainedTexts::has_source(uint64_t source) const { return has(source_key(source)) || has(source); }

bool TrainedTexts::has_row(uint64_t source, uint64_t target) const {
  return source == 0 ? has_source(target) : has(pair_key(source, target)) || has(target);
}

Overlap TrainedTexts::overlap(const Split& split) const {
  Overlap found{std::vector<bool>(split.record_of_row.size()), std::vector<bool>(split.pairs.size()),
                complete_};
  for (const RowText& text : split.texts) {
    if (has_row(text.source, text.target)) found.rows[text.row] = true;
  }
  for (size_t i = 0; i < split.source_hashes.size(); ++i)
    found.sources[i] = has_source(split.source_hashes[i]);
  return found;
}

}  // namespace dlm
