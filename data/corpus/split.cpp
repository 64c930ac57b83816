#include "data/corpus/split.h"

#include <algorithm>
#include <filesystem>

#include "data/io/stable_hash.h"
#include "data/readers/text_stream.h"
#include "engine/error.h"

namespace dlm {
namespace {

bool is_pipe(const DataFile& file) {
  std::error_code unreadable;
  return file.path == "-" || std::filesystem::is_other(file.path, unreadable);
}

// Each text is stored after its size: the source, the turns' roles and texts, and the targets. An empty one
// ends each list.
void store(const Record& record, Spool& spool) {
  const auto put = [&](std::string_view text) {
    const size_t size = text.size();
    spool.write({reinterpret_cast<const char*>(&size), sizeof size});
    spool.write(text);
  };
  put(record.source);
  for (const Turn& turn : record.turns) put(turn.role), put(turn.text);
  put("");
  std::ranges::for_each(record.targets, put);
  put("");
}

void replay(Spool& spool, const Survey::Take& take) {
  const ReadBytes read = spool.reader();
  int64_t left = spool.size();
  const auto next = [&] {
    size_t size = 0;
    read(reinterpret_cast<char*>(&size), sizeof size);
    std::string text(size, 0);
    left -= static_cast<int64_t>(sizeof size + read(text.data(), size));
    return text;
  };
  while (left > 0) {
    Record record{next(), {}};
    for (std::string role = next(); !role.empty(); role = next()) record.turns.push_back({role, next()});
    for (std::string target = next(); !target.empty(); target = next())
      record.targets.push_back(std::move(target));
    take(std::move(record));
  }
}

}  // namespace

SplitReader::SplitReader(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                         const TrainedTexts& inherited, const Notice& notice,
                         const std::function<void()>& on_record)
    : options_(options.read),
      notice_(notice),
      files_(training_files(options.files, notice)),
      survey_(options, options.valid.empty() && files_.valid.empty(), tokenizer, inherited) {
  if (!options.valid.empty()) files_.valid.clear();
  if (survey_.has_work()) {
    const bool has_pipe = std::ranges::any_of(files_.train, is_pipe);
    read_files(files_.train, options_, notice, [&](const Record& record) {
      survey_.add(record);
      if (has_pipe) store(record, piped_);
      on_record();
    });
  }
  tokenizer_ = survey_.finish();
}

void SplitReader::read(const Survey::Take& train, const Survey::Take& valid) {
  if (has_valid_files()) read_files(files_.valid, options_, notice_, valid);
  const auto divide = [&](Record record) { survey_.divide(std::move(record), train, valid); };
  if (piped_.size() > 0) return replay(piped_, divide);
  read_files(files_.train, options_, survey_.has_work() ? Notice() : notice_, divide);
}

namespace {

constexpr size_t kSampleBytes = size_t{16} << 20, kPieceBytes = size_t{16} << 10;
constexpr size_t kShortestEnd = 32;  // bytes that are worth cutting from a document
constexpr std::string_view kSpaces = " \t\n";

// A chat's answers are each other's context, so they go together, by its first question.
uint64_t key_of(const Record& record) {
  const auto question = std::ranges::find(record.turns, "user", &Turn::role);
  if (question != record.turns.end()) return stable_hash(trimmed(question->text));
  return stable_hash(record.source.empty() ? record.targets[0] : record.source);
}

uint64_t pair_key_of(const Record& record, uint64_t key) {
  return record.source.empty() ? key : hash_after(key, record.targets[0]);
}

int64_t bytes_of(const Record& record) {
  int64_t bytes = 0;
  for (const std::string& target : record.targets) bytes += std::ssize(record.source) + std::ssize(target);
  return bytes;
}

size_t next_character(std::string_view text, size_t place) {
  while (place < text.size() && (text[place] & 0xC0) == 0x80) ++place;
  return place;
}

}  // namespace

Survey::Survey(const DataOptions& options, bool holds_out, std::optional<Tokenizer> tokenizer,
               const TrainedTexts& inherited)
    : share_(options.valid_share),
      limit_(holds_out && options.valid_share > 0 ? options.valid_limit : 0),
      vocabulary_(options.vocabulary),
      tokenizer_(std::move(tokenizer)),
      inherited_(inherited) {
  if (!(share_ >= 0 && share_ < 1)) throw InputError("data.valid_share must be at least 0 and less than 1");
}

void Survey::add(const Record& record) {
  const uint64_t key = key_of(record), pair_key = pair_key_of(record, key);
  bytes_ += static_cast<double>(bytes_of(record));
  count(sources_, key, record, true);
  if (!record.source.empty()) count(pairs_, pair_key, record, false);
  if (tokenizer_) return;
  const Sampled piece{.key = key, .pair_key = pair_key, .head = head_size(record)};
  sample(piece, record.source);
  for (const std::string& target : record.targets) sample(piece, target);
}

void Survey::count(Groups& groups, uint64_t key, const Record& record, bool whole_source) {
  if (groups.size() > limit_ && key > groups.rbegin()->first) return;
  Group& group = groups[key];
  group.bytes += bytes_of(record);
  group.rows += std::ssize(record.targets);
  const size_t head = head_size(record);
  group.has_unseen_end = head > 0;
  if (!inherited_.empty()) {
    const uint64_t source =
        record.source.empty() ? 0 : prefix_hashes(tokenizer_->encode_source(record)).back();
    group.is_seen |= source != 0 && whole_source && inherited_.has_source(source);
    for (const std::string_view target : record.targets) {
      const std::vector<uint64_t> pieces = prefix_hashes(tokenizer_->encode(target));
      group.is_seen |= inherited_.has_row(source, source == 0 ? pieces.front() : pieces.back());
      if (head == 0) continue;
      const size_t piece =
          std::min(tokenizer_->encode(target.substr(0, head)).size() / kHashedPiece, pieces.size() - 1);
      group.has_unseen_end = !inherited_.has_row(0, pieces[piece]);
    }
  }
  if (groups.size() > limit_ + 1) groups.erase(std::prev(groups.end()));
}

// What is left of a document when its last `share_` is cut off, at a space if one is near. 0 if it cannot be
// cut.
size_t Survey::head_size(const Record& record) const {
  const std::string_view text = record.targets[0];
  const auto end = static_cast<size_t>(share_ * static_cast<double>(text.size()));
  if (!record.source.empty() || record.targets.size() > 1 || end < kShortestEnd) return 0;
  const size_t place = text.size() - end, space = text.substr(place, kShortestEnd / 2).find_first_of(kSpaces);
  return space == std::string::npos ? next_character(text, place) : place + space;
}

void Survey::sample(Sampled piece, std::string_view text) {
  while (!text.empty()) {
    const size_t size = next_character(text, std::min(text.size(), kPieceBytes));
    if (piece.rank = scramble(++texts_); piece.rank < rank_cutoff_) {
      sample_.emplace_back(piece).text = text.substr(0, size);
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
    piece.head -= std::min(piece.head, size);
  }
}

// Holds out the groups in the lowest `share_` of the keys' range, as far as the budget goes, or else the
// first that is not large. Returns their bytes.
double Survey::hold_whole(const Groups& groups, double budget) {
  const auto threshold = static_cast<uint64_t>(share_ * 0x1p64);
  double held = 0;
  for (const auto& [key, group] : groups) {
    if (held_.size() == limit_ || (key > threshold && !held_.empty())) break;
    const double with_it = held + static_cast<double>(group.bytes);
    if (group.is_seen || with_it > (held_.empty() ? std::max(budget, bytes_ / 10) : budget)) continue;
    held_.insert(key);
    held = with_it;
  }
  return held;
}

void Survey::choose() {
  const double wanted = share_ * bytes_, budget = std::min(2 * wanted, (wanted + bytes_) / 2);
  double held = hold_whole(sources_, budget);
  if (held_.empty()) held = hold_whole(pairs_, budget);
  for (const auto& [key, group] : sources_) {
    const bool is_too_long = static_cast<double>(group.bytes) > budget && !held_.contains(key);
    if (held < wanted / 4 && is_too_long && group.has_unseen_end && held_.size() + cut_.size() < limit_)
      cut_.insert(key);
  }
  // A handful of short rows still spare one.
  for (const auto& [key, group] : sources_) {
    if (!held_.empty() || !cut_.empty()) return;
    if (!group.is_seen && group.rows == 1 && static_cast<double>(group.bytes) <= bytes_ / 2)
      held_.insert(key);
  }
}

Tokenizer Survey::finish() {
  if (limit_ > 0) choose();
  if (tokenizer_) return *tokenizer_;
  std::sort(sample_.begin(), sample_.end());
  std::vector<std::string> texts;
  for (Sampled& piece : sample_) {
    if (cut_.contains(piece.key)) piece.text.resize(std::min(piece.head, piece.text.size()));
    if (!held_.contains(piece.key) && !held_.contains(piece.pair_key)) texts.push_back(std::move(piece.text));
  }
  sample_ = std::vector<Sampled>();
  return Tokenizer::train(texts, vocabulary_);
}

void Survey::divide(Record record, const Take& train, const Take& valid) const {
  if (held_.empty() && cut_.empty()) return train(std::move(record));
  const uint64_t key = key_of(record);
  if (const size_t head = cut_.contains(key) ? head_size(record) : 0; head > 0) {
    std::string& text = record.targets[0];
    valid({"", {text.substr(text.find_first_not_of(kSpaces, head))}});
    text.resize(text.find_last_not_of(kSpaces, head - 1) + 1);
  }
  (held_.contains(key) || held_.contains(pair_key_of(record, key)) ? valid : train)(std::move(record));
}

}  // namespace dlm
