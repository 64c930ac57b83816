#include "data/corpus/shard.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <zlib.h>

#include <bit>
#include <cstring>
#include <exception>

#include "engine/error.h"

namespace dlm {
namespace {

static_assert(std::endian::native == std::endian::little, "shards are mapped as they are stored");

constexpr std::string_view kMagic = "DLMSHARD";
constexpr uint32_t kVersion = 1;
constexpr size_t kFlushBytes = size_t{1} << 20;

struct Header {
  char magic[8];
  uint32_t version, vocabulary, pairs, reserved;
};

// The counts come last, so that a shard is written in one pass and a cut-off one is noticed.
struct Footer {
  uint64_t tokens, texts;
  uint32_t checksum, reserved;
};

int token_bytes(int64_t vocabulary) { return vocabulary <= 1 << 16 ? 2 : 4; }
uint64_t padded(uint64_t bytes) { return (bytes + 7) / 8 * 8; }

template <class T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

template <class T>
void store(const T& value, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

}  // namespace

Shard::Shard(MappedFile file, std::string name, bool is_on_disk)
    : file_(std::move(file)), name_(std::move(name)), is_on_disk_(is_on_disk) {
  const std::string_view bytes = file_.bytes;
  if (!bytes.starts_with(kMagic)) throw InputError(concat(name_, ": not a shard"));
  if (bytes.size() < sizeof(Header) + sizeof(Footer)) fail("it is cut short");
  const auto header = load<Header>(bytes.data());
  if (header.version != kVersion) {
    throw InputError(
        concat(name_, ": shard format ", header.version, "; this program reads format ", kVersion));
  }
  if (header.vocabulary == 0 || header.vocabulary > INT32_MAX || header.pairs > 1)
    fail("its header is wrong");
  const auto footer = load<Footer>(bytes.data() + bytes.size() - sizeof(Footer));
  const uint64_t body = bytes.size() - sizeof(Header) - sizeof(Footer);
  const uint64_t token_part = padded(footer.tokens * token_bytes(header.vocabulary));
  if (footer.tokens > body || footer.texts > body || token_part + footer.texts * 8 != body) {
    fail("its size does not match its counts");
  }
  index_ = bytes.data() + sizeof(Header) + token_part;
  vocabulary_ = header.vocabulary;
  pairs_ = header.pairs == 1;
  tokens_ = static_cast<int64_t>(footer.tokens);
  texts_ = static_cast<int64_t>(footer.texts);
  checksum_ = footer.checksum;
  if (pairs_ && texts_ % 2 != 0) fail("a source has no target");
  for (int64_t text = 0; text < texts_; ++text) {
    if (start(text + 1) < start(text)) fail(concat("text ", text + 1, " ends before it starts"));
  }
  if (start(texts_) != tokens_) fail("its index does not cover its tokens");
}

int64_t Shard::start(int64_t text) const { return text == 0 ? 0 : load<int64_t>(index_ + (text - 1) * 8); }

void Shard::read(int64_t first, int64_t count, std::vector<Token>& into) const {
  expect(first >= 0 && count >= 0 && count <= tokens_ - first, name_, ": a read goes past the last token");
  const int width = token_bytes(vocabulary_);
  const char* bytes = file_.bytes.data() + sizeof(Header) + first * width;
  for (int64_t i = 0; i < count; ++i, bytes += width) {
    const uint32_t token = width == 2 ? load<uint16_t>(bytes) : load<uint32_t>(bytes);
    if (token >= vocabulary_) fail(concat("token ", first + i + 1, " is outside the vocabulary"));
    into.push_back(static_cast<Token>(token));
  }
}

std::vector<Token> Shard::bare_text(int64_t text, SpecialTokens special) const {
  const int begin = !pairs_ && special.begin != special.end ? 1 : 0, end = pairs_ ? 0 : 1;
  std::vector<Token> tokens;
  tokens.reserve(length(text));
  read(start(text) + begin, length(text) - begin - end, tokens);
  return tokens;
}

void Shard::release() const {
  if (is_on_disk_) madvise(const_cast<char*>(file_.bytes.data()), file_.bytes.size(), MADV_DONTNEED);
}

bool Shard::matches_checksum() const {
  const std::string_view bytes = file_.bytes.substr(0, file_.bytes.size() - sizeof(Footer));
  uint32_t checksum = 0;
  for (size_t first = 0; first < bytes.size(); first += kPassBytes, release()) {
    const std::string_view part = bytes.substr(first, kPassBytes);
    checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(part.data()), part.size());
  }
  return checksum == checksum_;
}

void Shard::save(const std::string& path) const {
  AtomicFile file(path);
  for (size_t first = 0; first < file_.bytes.size(); first += kPassBytes) {
    file.write(file_.bytes.substr(first, kPassBytes));
    release();
  }
  file.commit();
}

void verify(std::span<const Shard> shards) {
  std::vector<char> matches(shards.size());
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < shards.size(); ++i) matches[i] = shards[i].matches_checksum() ? 1 : 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (matches[i] == 0) shards[i].fail("it does not match its checksum");
  }
}

void Shard::fail(std::string_view cause) const {
  throw InputError(concat(name_, ": the shard is damaged: ", cause, "; copy it again or run dlm data again"));
}

ShardWriter::ShardWriter(int vocabulary, bool pairs, std::function<void(std::string_view)> write)
    : vocabulary_(vocabulary), write_(std::move(write)) {
  Header header{{}, kVersion, static_cast<uint32_t>(vocabulary), pairs, 0};
  kMagic.copy(header.magic, kMagic.size());
  store(header, pending_);
}

void ShardWriter::add(std::span<const Token> text) {
  const int width = token_bytes(vocabulary_);
  for (const Token token : text) {
    if (width == 2) {
      store(static_cast<uint16_t>(token), pending_);
    } else {
      store(token, pending_);
    }
  }
  ends_.push_back(tokens() + static_cast<int64_t>(text.size()));
  if (pending_.size() >= kFlushBytes) flush();
}

void ShardWriter::finish() {
  const uint64_t bytes = tokens() * token_bytes(vocabulary_);
  pending_.append(padded(bytes) - bytes, '\0');
  for (const int64_t end : ends_) {
    store(end, pending_);
    if (pending_.size() >= kFlushBytes) flush();
  }
  flush();
  store(Footer{static_cast<uint64_t>(tokens()), ends_.size(), checksum_, 0}, pending_);
  flush();
}

void ShardWriter::flush() {
  checksum_ = crc32_z(checksum_, reinterpret_cast<const Bytef*>(pending_.data()), pending_.size());
  write_(pending_);
  pending_.clear();
}

namespace {

constexpr size_t kBatchBytes = size_t{4} << 20;
// A shard's index is in memory until it is closed, and a file of a few gigabytes is easy to copy.
constexpr int64_t kShardTexts = int64_t{1} << 20, kShardTokens = int64_t{1} << 30;

using Texts = std::vector<std::vector<Token>>;

// A record's source, which may be empty, and then its targets.
Texts encode(const Record& record, const Tokenizer& tokenizer, bool pairs) {
  Texts texts;
  texts.push_back(pairs ? tokenizer.encode_source(record) : std::vector<Token>());
  for (const std::string& target : record.targets)
    texts.push_back(pairs ? tokenizer.encode_answer(target) : tokenizer.encode(target));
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
