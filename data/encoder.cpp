#include "data/encoder.h"

#include <fmt/format.h>

#include <exception>

namespace dlm {
namespace {

constexpr size_t kBatchBytes = size_t{4} << 20;
// A shard's index is in memory until it is closed, and a file of a few gigabytes is easy to copy.
constexpr int64_t kShardTexts = int64_t{1} << 20, kShardTokens = int64_t{1} << 30;

using Texts = std::vector<std::vector<Token>>;

// A record's source, which may be empty, and then its targets.
Texts encode(const Record& record, const Tokenizer& tokenizer, bool pairs) {
  Texts texts;
  texts.push_back(pairs ? tokenizer.encode(record.source) : std::vector<Token>());
  for (const std::string& target : record.targets) texts.push_back(tokenizer.encode(target));
  return texts;
}

}  // namespace

Encoder::Encoder(Tokenizer tokenizer, bool pairs, std::string stem)
    : tokenizer_(std::move(tokenizer)), pairs_(pairs), stem_(std::move(stem)) {}

void Encoder::add(Record record) {
  batch_bytes_ += sizeof(Record) + record.source.size();
  for (const std::string& target : record.targets) batch_bytes_ += sizeof(std::string) + target.size();
  batch_.push_back(std::move(record));
  if (batch_bytes_ >= kBatchBytes) encode_batch();
}

void Encoder::add_encoded(std::span<const Token> source, std::vector<Token> target) {
  ShardWriter& shard = writer();
  if (pairs_) {
    shard.add(source);
  } else {
    const SpecialTokens special = tokenizer_.special();
    if (special.begin != special.end) target.insert(target.begin(), special.begin);
    target.push_back(special.end);
  }
  shard.add(target);
  items_ += 1;
  tokens_ += std::ssize(source) + std::ssize(target);
  if (shard.texts() >= kShardTexts || shard.tokens() >= kShardTokens) close_shard();
}

std::vector<Shard> Encoder::finish() {
  encode_batch();
  close_shard();
  return std::move(shards_);
}

void Encoder::encode_batch() {
  std::vector<Texts> encoded(batch_.size());
  std::vector<std::exception_ptr> failures(batch_.size());  // an exception may not leave a parallel loop
#pragma omp parallel for schedule(dynamic, 4) if (batch_bytes_ > 65536)
  for (size_t i = 0; i < batch_.size(); ++i) {
    try {
      encoded[i] = encode(batch_[i], tokenizer_, pairs_);
    } catch (...) {
      failures[i] = std::current_exception();
    }
  }
  for (size_t i = 0; i < encoded.size(); ++i) {
    if (failures[i]) std::rethrow_exception(failures[i]);
    Texts& texts = encoded[i];
    for (size_t target = 1; target < texts.size(); ++target) add_encoded(texts[0], std::move(texts[target]));
  }
  batch_.clear();
  batch_bytes_ = 0;
}

ShardWriter& Encoder::writer() {
  if (writer_) return *writer_;
  if (stem_.empty())
    return writer_.emplace(tokenizer_.size(), pairs_,
                           [this](std::string_view bytes) { spool_.write(bytes); });
  files_.push_back(fmt::format("{}-{:05}.shard", stem_, files_.size()));
  file_ = std::make_unique<AtomicFile>(files_.back());
  return writer_.emplace(tokenizer_.size(), pairs_, [this](std::string_view bytes) { file_->write(bytes); });
}

void Encoder::close_shard() {
  if (!writer_) return;
  writer_->finish();
  writer_.reset();
  if (stem_.empty()) {
    const bool is_on_disk = spool_.is_on_disk();
    shards_.emplace_back(spool_.finish(), "the tokenised text", is_on_disk);
    spool_ = Spool(0);
  } else {
    file_->commit();
  }
}

}  // namespace dlm
