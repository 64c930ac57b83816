#include "data/survey.h"

#include <algorithm>

#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kSampleBytes = size_t{16} << 20, kPieceBytes = size_t{16} << 10;

uint64_t key_of(const Record& record) {
  return stable_hash(record.source.empty() ? record.targets[0] : record.source);
}

}  // namespace

// FNV-1a, scrambled so that the high bits are uniform too.
Survey::Survey(const DataOptions& options, bool keeps_sample)
    : share_(options.valid_share),
      limit_(options.valid.empty() && options.valid_share > 0 ? options.valid_limit : 0),
      keeps_sample_(keeps_sample) {
  if (!(share_ >= 0 && share_ < 1)) throw InputError("data.valid_share must be at least 0 and less than 1");
  if (options.valid_limit < 0) throw InputError("data.valid_limit cannot be negative");
}

void Survey::add(const Record& record) {
  const uint64_t key = key_of(record);
  // One key more than the limit is kept, to know that something is left to train on.
  if (held_.size() <= limit_ || key < *held_.rbegin()) held_.insert(key);
  if (held_.size() > limit_ + 1) held_.erase(std::prev(held_.end()));
  if (!keeps_sample_) return;
  sample(key, record.source);
  for (const std::string& target : record.targets) sample(key, target);
}

void Survey::sample(uint64_t key, std::string_view text) {
  while (!text.empty()) {
    size_t size = std::min(text.size(), kPieceBytes);
    while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;  // not inside a character
    if (const uint64_t rank = scramble(++texts_); rank < rank_cutoff_) {
      sample_.push_back({rank, key, std::string(text.substr(0, size))});
      std::push_heap(sample_.begin(), sample_.end());
      sample_bytes_ += size + sizeof(Sampled);
    }
    while (sample_bytes_ > kSampleBytes) {
      std::pop_heap(sample_.begin(), sample_.end());
      rank_cutoff_ = sample_.back().rank;
      sample_bytes_ -= sample_.back().text.size() + sizeof(Sampled);
      sample_.pop_back();
    }
    text.remove_prefix(size);
  }
}

void Survey::finish() {
  if (!held_.empty()) held_.erase(std::prev(held_.end()));
  if (held_.empty()) return;
  const auto threshold = static_cast<uint64_t>(share_ * 0x1p64);
  held_.erase(held_.upper_bound(std::max(threshold, *held_.begin())), held_.end());  // never none
}

bool Survey::holds_out(const Record& record) const {
  return !held_.empty() && held_.contains(key_of(record));
}

Tokenizer Survey::train_tokenizer(int vocabulary) {
  std::sort(sample_.begin(), sample_.end());
  std::vector<std::string> texts;
  for (Sampled& sampled : sample_) {
    if (!held_.contains(sampled.key)) texts.push_back(std::move(sampled.text));
  }
  sample_ = std::vector<Sampled>();
  return Tokenizer::train(texts, vocabulary);
}

}  // namespace dlm
