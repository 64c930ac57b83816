#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <numeric>

#include "data/embeddings/embeddings.h"
#include "data/io/files.h"
#include "data/io/safetensors.h"
#include "data/readers/text_stream.h"
#include "data/readers/unpack.h"
#include "data/tokenizer/model_folder.h"
#include "engine/error.h"
#include "engine/random.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kWidestTable = 1 << 16;
constexpr float kLargestValue = 1e9;  // so that sums of squares stay finite

bool is_file_or_pipe(const fs::path& path) { return is_present(path) && !is_folder(path); }

std::vector<Token> all_tokens(const Tokenizer& tokenizer) {
  std::vector<Token> tokens(tokenizer.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

// The first rows of `tensor`, one for each of `tokens`.
EmbeddingTable table_of(const StoredTensor& tensor, std::vector<Token> tokens, const std::string& path) {
  if (tensor.shape.size() != 2 || tensor.shape[0] < std::ssize(tokens) || tensor.shape[1] < 1 ||
      tensor.shape[1] > kWidestTable) {
    throw InputError(fmt::format(
        "{}: tensor {}: its shape is [{}], but {} tokens each need a row, of at most {} numbers", path,
        tensor.name.substr(0, 200), fmt::join(tensor.shape, ", "), tokens.size(), kWidestTable));
  }
  std::vector<float> values;
  read_numbers(tensor, 0, std::ssize(tokens) * tensor.shape[1], path, appending_to(values));
  return {static_cast<int>(tensor.shape[1]), std::move(values), std::move(tokens)};
}

constexpr std::string_view kTensorNames[] = {"word_embeddings", "wte",      "embed_tokens",
                                             "tok_embeddings",  "embed_in", "shared"};

bool names_token_embeddings(const std::string& name) {
  return std::ranges::any_of(kTensorNames,
                             [&](auto part) { return ("." + name).ends_with(concat(".", part, ".weight")); });
}

Embeddings read_model(const std::string& model) {
  const Tokenizer tokenizer = Tokenizer::load(model);
  const ModelWeights weights(model);
  for (const std::string& name : weights.names()) {
    if (names_token_embeddings(name))
      return {tokenizer, table_of(weights.at(name), all_tokens(tokenizer), weights.path_of(name))};
  }
  throw InputError(fmt::format("{}: no tensor is a token embedding: no name ends in {}.weight",
                               weights.path(), fmt::join(kTensorNames, ".weight, ")));
}

// Lines of a word and its numbers, as GloVe writes them; word2vec and fastText put "words width" first.
class WordVectorReader {
 public:
  WordVectorReader(Input& input, const Notice& notice) : stream_(input), notice_(notice) {}

  Embeddings read() && {
    for (std::string line; !is_full();) {
      line_ = stream_.line();
      if (!stream_.read_line(line)) break;
      split(line);
      if (!fields_.empty() && (width_ > 0 || !read_width())) read_word();
    }
    if (ids_.empty()) fail("no word vectors: each line needs a word and its numbers");
    if (is_full() && !stream_.ahead(1).empty()) {
      tell(concat("a tokenizer has room for only its first ", ids_.size(), " words"));
    } else if (promised_ > 0 && promised_ != lines_) {
      stream_.fail(1, concat("the header promises ", promised_, " words, but there are ", lines_));
    }
    if (lines_ > std::ssize(ids_)) tell(concat("repeated words, left out: ", lines_ - std::ssize(ids_)));
    add_missing_rows();
    const Tokenizer tokenizer = Tokenizer::parse(tokenizer_json(), stream_.name());
    return {tokenizer, {static_cast<int>(width_), std::move(values_), all_tokens(tokenizer)}};
  }

 private:
  static constexpr size_t kMostWords = 500'000, kMostLetters = 7 << 20, kLongestWord = 4096;
  static constexpr const char* kSpecial[] = {"<|begin|>", "<|separator|>", "<|endoftext|>"};
  static constexpr const char* kUnknown = "[UNK]";

  template <class T = double>
  static std::optional<T> number(std::string_view field) {
    T value{};
    const char* end = field.data() + field.size();
    const auto [stop, error] = std::from_chars(field.data() + field.starts_with('+'), end, value);
    return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
  }

  [[noreturn]] void fail(const std::string& cause) const { stream_.fail(line_, cause); }
  void tell(const std::string& line) const {
    if (notice_) notice_(concat(stream_.name(), ": ", line));
  }
  bool is_full() const { return ids_.size() == kMostWords || letters_ > kMostLetters; }

  void split(std::string_view line) {
    fields_.clear();
    for (size_t start = 0, i = 0; i <= line.size(); ++i) {
      if (i < line.size() && line[i] != ' ' && line[i] != '\t') continue;
      if (i > start) fields_.push_back(line.substr(start, i - start));
      if (std::ssize(fields_) > 2 * kWidestTable) fail(concat("more than ", kWidestTable, " numbers"));
      start = i + 1;
    }
  }

  // From the first line. True if that is a header.
  bool read_width() {
    const bool is_header = fields_.size() == 2 && number<int64_t>(fields_[0]) && number<int64_t>(fields_[1]);
    if (is_header) {
      promised_ = number<int64_t>(fields_[0]).value_or(0);
      width_ = number<int64_t>(fields_[1]).value_or(0);
    } else {
      width_ = fields_.end() - std::find_if(fields_.begin() + 1, fields_.end(), number<double>);
    }
    if (width_ < 2 || width_ > kWidestTable)
      fail(concat("not word vectors: a line needs a word, then 2 to ", kWidestTable, " numbers"));
    return is_header;
  }

  // The word may hold spaces, so the numbers are counted from the end.
  void read_word() {
    const int64_t parts = std::ssize(fields_) - width_;
    const auto numbers = fields_.end() - std::min(width_, std::ssize(fields_));
    // The 66 of "route 66 0.1 0.2" is told from a number too many by the fractions after it.
    const bool has_more =
        parts > 1 && number(numbers[-1]) &&
        (!number<int64_t>(numbers[-1]) || std::all_of(numbers, fields_.end(), number<int64_t>));
    if (parts < 1 || has_more)
      fail(concat("expected a word and ", width_, " numbers, found ", fields_.size(), " fields"));
    const std::string word = fmt::format("{}", fmt::join(fields_.begin(), numbers, " "));
    if (word.size() > kLongestWord) fail(concat("the word is longer than ", kLongestWord, " bytes"));
    const bool is_new = ids_.emplace(word, ids_.size()).second;
    for (auto field = numbers; field != fields_.end(); ++field) {
      const double value = number(*field).value_or(NAN);
      if (!(std::abs(value) <= kLargestValue))
        fail(concat("field ", field - fields_.begin() + 1, " is not a number from -1e9 to 1e9"));
      if (is_new) values_.push_back(static_cast<float>(value));
    }
    has_capitals_ |= word[0] >= 'A' && word[0] <= 'Z' && word != "UNK";
    letters_ += word.size();
    ++lines_;
  }

  // Random rows as long as the others, which puts them far from every word.
  void add_missing_rows() {
    double squares = 0;
    for (const double value : values_) squares += value * value;
    const auto norm = static_cast<float>(std::sqrt(squares / static_cast<double>(ids_.size())));
    const Stream stream = random_stream(0, Purpose::kEmbeddings, 0, kAddedRows);
    for (const char* name : {kUnknown, kSpecial[0], kSpecial[1], kSpecial[2]}) {
      if (!ids_.emplace(name, ids_.size()).second) continue;
      for (int64_t i = 0; i < width_; ++i)
        values_.push_back(static_cast<float>(stream.normal(0, ids_.size(), i)));
      set_norm(std::span(values_).last(width_), norm);
    }
  }

  // WordPiece with a prefix that no word has, so a word is one token or unknown.
  std::string tokenizer_json() {
    Json root = Json::parse(R"({"version": "1.0", "truncation": null, "padding": null, "post_processor": null,
      "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": false, "strip_accents": false},
      "pre_tokenizer": {"type": "BertPreTokenizer"},
      "decoder": {"type": "WordPiece", "prefix": " ", "cleanup": true},
      "model": {"type": "WordPiece", "continuing_subword_prefix": " ", "max_input_chars_per_word": 100}})");
    root["normalizer"]["lowercase"] = !has_capitals_;
    root["model"]["unk_token"] = kUnknown;
    root["model"]["vocab"] = ids_;
    for (const char* name : kSpecial) tokenizer::add_special_token(root, name);
    return root.dump();
  }

  TextStream stream_;
  const Notice& notice_;
  std::vector<std::string_view> fields_;
  std::map<std::string, size_t> ids_;
  std::vector<float> values_;
  int64_t line_ = 1, width_ = 0, promised_ = 0, lines_ = 0;
  size_t letters_ = 0;
  bool has_capitals_ = false;
};

}  // namespace

void save_table(const std::string& path, const EmbeddingTable& table) {
  const StoredTensor tensors[] = {
      {"embeddings", "F32", {table.rows(), table.width}, std::as_bytes(std::span(table.values))},
      {"tokens", "I32", {table.rows()}, std::as_bytes(std::span(table.tokens))}};
  write_sealed_safetensors(path, tensors);
}

EmbeddingTable load_table(const std::string& path, const Tokenizer& tokenizer) {
  const Safetensors file(path);
  file.check_seal();
  const StoredTensor& listed = file.at("tokens");
  std::vector<Token> tokens(listed.dtype == "I32" ? listed.bytes.size() / sizeof(Token) : 0);
  if (!tokens.empty()) std::memcpy(tokens.data(), listed.bytes.data(), listed.bytes.size());
  if (tokens.empty() || tokens.front() < 0 || tokens.back() >= tokenizer.size() ||
      std::adjacent_find(tokens.begin(), tokens.end(), std::greater_equal()) != tokens.end()) {
    throw InputError(concat(path, ": tensor tokens must be ascending I32 ids below ", tokenizer.size(),
                            ", the size of the tokenizer beside it"));
  }
  const SpecialTokens special = tokenizer.special();
  for (const Token token : {special.begin, special.separator, special.end}) {
    if (!std::ranges::binary_search(tokens, token))
      throw InputError(concat(path, ": has no row for the special token ", token));
  }
  return table_of(file.at("embeddings"), std::move(tokens), path);
}

Embeddings read_embeddings(const std::string& name, const Notice& notice) {
  const fs::path path = name;
  if (is_file_or_pipe(path / kTableFile)) {
    const Tokenizer tokenizer = Tokenizer::load(name);
    return {tokenizer, load_table(path / kTableFile, tokenizer)};
  }
  if (is_file_or_pipe(path) && path.extension() == ".safetensors")
    throw InputError(name + ": give its folder, which also holds tokenizer.json");
  // A mistyped file's name should not be sent to the hub as a model's.
  const bool is_text = name == "-" || is_file_or_pipe(path) || name.ends_with(".txt") ||
                       name.ends_with(".vec") || name.ends_with(".gz") || name.ends_with(".zip");
  if (!is_text) return read_model(name);
  Embeddings vectors;
  unpack_one(name, [&](Input& input) { vectors = WordVectorReader(input, notice).read(); });
  return vectors;
}

Embeddings make_embeddings(const DataOptions& data, const EmbeddingOptions& options, uint64_t seed,
                           const Notice& notice) {
  std::optional<Embeddings> named = named_table(data, options, notice);
  const std::optional<Tokenizer> tokenizer = named ? std::optional(named->tokenizer) : std::nullopt;
  if (named && data.files.empty())
    return {named->tokenizer, prepare_table(*std::move(named), nullptr, options, seed)};
  const Dataset dataset = load_dataset(data, tokenizer, notice);
  expect_known(*dataset.train, dataset.tokenizer, nullptr, data.files[0]);
  return {dataset.tokenizer, table_for(dataset, std::move(named), options, kLearnedWidth, seed)};
}

// The table is written last, so a folder that was left half done holds at most a tokenizer beside a partial
// table.
void write_table_folder(NewFolder& folder, const Embeddings& embeddings) {
  write_file(folder / "tokenizer.json", embeddings.tokenizer.json());
  save_table(folder / kTableFile, embeddings.table);
  folder.finish();
}

}  // namespace dlm
