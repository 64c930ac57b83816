#include "data/tokenizer/pipeline.h"

#include <map>
#include <unordered_map>

#include "data/tokenizer/json_field.h"

// Reads versions 1.0 and 2.0 of the format. Whatever would change the ids and is not implemented is refused.
namespace dlm::tokenizer {
namespace {

constexpr size_t kLongestToken = 4096;      // bytes; bounds the work that matching does at each byte of text
constexpr size_t kMostTrieBytes = 8 << 20;  // a trie takes up to 70 bytes for each

// The stages of a "Sequence", or the one stage that `field` is.
std::vector<Field> stages_of(const Field& field, const char* list_name) {
  if (!field.present()) return {};
  if (field["type"].text() != "Sequence") return {field};
  std::vector<Field> stages;
  const Field list = field[list_name];
  for (size_t i = 0; i < list.size(); ++i) {
    for (const Field& stage : stages_of(list.item(i), list_name)) stages.push_back(stage);
  }
  return stages;
}

Normalizer read_normalizer(const Field& field) {
  constexpr size_t kMostSteps = 16;
  const std::map<std::string, Normalizer::Step> named = {{"NFC", Normalizer::kNfc},
                                                         {"NFD", Normalizer::kNfd},
                                                         {"Lowercase", Normalizer::kLowercase},
                                                         {"StripAccents", Normalizer::kStripAccents}};
  std::vector<Normalizer::Step> steps;
  for (const Field& stage : stages_of(field, "normalizers")) {
    const std::string& type = stage["type"].text();
    if (named.contains(type)) {
      steps.push_back(named.at(type));
      continue;
    }
    if (type != "BertNormalizer") stage.refuse(type);
    const bool lower = stage["lowercase"].flag_or(true);
    if (stage["clean_text"].flag_or(true)) steps.push_back(Normalizer::kBertClean);
    if (stage["handle_chinese_chars"].flag_or(true)) steps.push_back(Normalizer::kBertSpaceIdeographs);
    if (stage["strip_accents"].flag_or(lower)) steps.push_back(Normalizer::kBertStripAccents);
    if (lower) steps.push_back(Normalizer::kLowercase);
  }
  if (steps.size() > kMostSteps) field.fail("has more than ", kMostSteps, " steps");
  return {steps};
}

WordRule::Pattern read_split(const Field& split) {
  const std::string behavior = split["behavior"].text_or("Isolated");
  if (behavior != "Isolated") split.refuse("Split with behavior " + behavior);
  if (split["invert"].flag_or(false)) split.refuse("Split with invert");
  const Field regex = split["pattern"]["Regex"];
  if (!regex.present()) split.refuse("Split at a string");
  const std::string pattern = (regex.json().is_object() ? regex["pattern"] : regex).text();
  if (pattern == kLlamaPattern) return WordRule::kLlama;
  if (pattern != kGpt2Pattern && pattern != kQwenPattern) split.refuse("Split with the pattern " + pattern);
  return pattern == kGpt2Pattern ? WordRule::kGpt2 : WordRule::kQwen;
}

// The ids that a post-processor would put before and after a text.
std::pair<Token, Token> read_frame(const Field& field) {
  for (const Field& stage : stages_of(field, "processors")) {
    const std::string& type = stage["type"].text();
    if (type == "BertProcessing" || type == "RobertaProcessing") {
      return {stage["cls"].item(1).number_below(kMostTokens), stage["sep"].item(1).number_below(kMostTokens)};
    }
    const Field single = stage["single"];
    if (type != "TemplateProcessing" || single.size() == 0) continue;
    const auto token_of = [&](const Field& part) {
      const Field name = part["SpecialToken"]["id"];
      const Field ids = (name.present() ? stage["special_tokens"][name.text().c_str()] : part)["ids"];
      return ids.size() == 1 ? ids.item(0).number_below(kMostTokens) : kNoToken;
    };
    return {token_of(single.item(0)), token_of(single.item(single.size() - 1))};
  }
  return {kNoToken, kNoToken};
}

class Reader {
 public:
  explicit Reader(Field root) : root_(std::move(root)), model_(root_["model"]) {}

  Pipeline read() && {
    if (!model_.present()) throw InputError("not a tokenizer.json: it has no model");
    const std::string version = root_["version"].text_or("1.0");
    if (version != "1.0" && version != "2.0") root_["version"].refuse(version);
    const std::string type = model_type();
    if (type != "BPE" && type != "WordPiece") model_.refuse(type);

    pipeline_.normalizer = read_normalizer(root_["normalizer"]);
    read_pre_tokenizer();
    read_vocabulary();
    if (type == "BPE") {
      read_bpe();
    } else {
      read_word_piece();
    }
    const Field added = root_["added_tokens"];
    for (size_t i = 0; i < added.size(); ++i) read_added_token(added.item(i));
    choose_special_tokens();
    return std::move(pipeline_);
  }

 private:
  // Old files leave the type out.
  std::string model_type() const {
    return model_["type"].text_or(model_["merges"].present()                     ? "BPE"
                                  : model_["max_input_chars_per_word"].present() ? "WordPiece"
                                  : model_["vocab"].json().is_array()            ? "Unigram"
                                                                                 : "WordLevel");
  }

  void read_pre_tokenizer() {
    const std::map<std::string, WordRule::Pattern> named = {{"BertPreTokenizer", WordRule::kBert},
                                                            {"Whitespace", WordRule::kWhitespace},
                                                            {"WhitespaceSplit", WordRule::kWhitespaceSplit}};
    WordRule& words = pipeline_.words;
    for (const Field& stage : stages_of(root_["pre_tokenizer"], "pretokenizers")) {
      const std::string& type = stage["type"].text();
      const bool first = words.digits == WordRule::kKept && words.pattern == WordRule::kWhole;
      const auto require = [&](bool in_order, const char* option = "") {
        if (!in_order || byte_level_) stage.refuse(type + option + " after another pre-tokenizer");
      };
      if (type == "Digits") {
        // After a pattern that only looks at a character's neighbours, they cut just as they would before it.
        require(first || (words.digits == WordRule::kKept && words.pattern >= WordRule::kBert));
        words.digits = stage["individual_digits"].flag_or(false) ? WordRule::kSingly : WordRule::kInRuns;
      } else if (type == "Split" || named.contains(type)) {
        require(words.pattern == WordRule::kWhole);
        words.pattern = type == "Split" ? read_split(stage) : named.at(type);
      } else if (type == "ByteLevel") {
        const bool splits = stage["use_regex"].flag_or(true);
        pipeline_.prefix_space = stage["add_prefix_space"].flag_or(true);
        require(!splits || words.pattern == WordRule::kWhole);
        require(!pipeline_.prefix_space || first, " with add_prefix_space");
        if (splits) words.pattern = WordRule::kGpt2;
        byte_level_ = true;
      } else {
        stage.refuse(type);
      }
    }
    byte_level_ |= model_["byte_level"].flag_or(false);
    for (const Field& stage : stages_of(root_["piece_normalizer"], "normalizers")) {
      if (stage["type"].text() != "PrefixSpace") stage.refuse(stage["type"].text());
      pipeline_.prefix_space = true;
    }
  }

  void read_vocabulary() {
    const Field vocabulary = model_["vocab"];
    if (!vocabulary.json().is_object() || vocabulary.json().empty())
      vocabulary.fail("must map tokens to ids");
    ids_.reserve(vocabulary.json().size());
    for (const auto& [spelling, id] : vocabulary.json().get_ref<const Field::Json::object_t&>()) {
      if (!Field::is_number_below(id, kMostTokens)) {
        vocabulary.fail("the id of ", Field::excerpt(spelling), " must be a whole number below ",
                        kMostTokens);
      }
      if (spelling.size() > kLongestToken)
        vocabulary.fail("a token is longer than ", kLongestToken, " bytes");
      ids_.emplace(spelling, id.get<Token>());
    }
  }

  Token find(std::string_view spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? kNoToken : found->second;
  }

  Token unknown_token() const {
    const Field name = model_["unk_token"];
    const Token token = find(name.text());
    if (token == kNoToken) name.fail(Field::excerpt(name.text()), " is not in the vocabulary");
    return token;
  }

  Piece& piece(Token token) {
    if (static_cast<size_t>(token) >= pipeline_.pieces.size()) pipeline_.pieces.resize(token + 1);
    return pipeline_.pieces[token];
  }

  void add_to_trie(Trie& trie, std::string_view spelling, Token token) {
    trie_bytes_ += spelling.size();
    if (trie_bytes_ > kMostTrieBytes) model_.fail("the tokens take more than ", kMostTrieBytes >> 20, " MiB");
    trie.add(spelling, token);
  }

  void require_decoder(const std::string& wanted) const {
    const Field decoder = root_["decoder"];
    if (decoder.present() && decoder["type"].text() != wanted) {
      decoder.refuse(concat(decoder["type"].text(), " with a ", model_type(), " model"));
    }
  }

  void read_bpe() {
    if (model_["byte_fallback"].flag_or(false)) model_.refuse("byte_fallback");
    for (const char* option : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!model_[option].text_or("").empty()) model_.refuse(concat("BPE with ", option));
    }
    if (model_["dropout"].present() && model_["dropout"].json() != 0) model_.refuse("dropout");
    require_decoder(byte_level_ ? "ByteLevel" : "");
    const Field merges = model_["merges"];
    PairTable<Merge> table;
    for (size_t rank = 0; rank < merges.size(); ++rank) read_merge(merges, rank, table);
    if (byte_level_) return read_byte_bpe(std::move(table));

    CharacterBpe& model = pipeline_.model.emplace<CharacterBpe>();
    model.merges = std::move(table);
    if (model_["unk_token"].present()) model.unknown = pipeline_.unknown = unknown_token();
    for (const char* option : {"fuse_unk", "ignore_merges"}) {
      if (model_[option].flag_or(false)) model_.refuse(option);
    }
    for (const auto& [spelling, token] : ids_) {
      if (!spelling.empty() && first_character(spelling).size == spelling.size())
        model.characters.add(spelling, token);
      piece(token) = text_of(spelling);
    }
  }

  void read_byte_bpe(PairTable<Merge> merges) {
    std::array<Token, 256> byte_tokens{};
    for (int byte = 0; byte < 256; ++byte) {
      Token& token = byte_tokens[byte];
      token = find(spell_bytes(std::string(1, static_cast<char>(byte))));
      if (token != kNoToken || !model_["unk_token"].present()) continue;
      if (model_["fuse_unk"].flag_or(false)) model_.refuse("fuse_unk");
      token = pipeline_.unknown = unknown_token();
    }
    Bpe& model = pipeline_.model.emplace<Bpe>(byte_tokens, std::move(merges));
    const bool takes_whole_words = model_["ignore_merges"].flag_or(false);
    for (const auto& [spelling, token] : ids_) {
      const std::optional<std::string> bytes = spelled_bytes(spelling);
      if (bytes && takes_whole_words) model.whole_words[*bytes] = token;
      const std::string text = bytes.value_or(std::string(spelling));
      piece(token) = {text, text};
    }
  }

  // Either "a b" or ["a", "b"].
  void read_merge(const Field& merges, size_t rank, PairTable<Merge>& table) const {
    const auto view = [](const Field::Json& text) -> std::string_view {
      return text.get_ref<const std::string&>();
    };
    const Field::Json& merge = merges.json()[rank];
    std::string_view left, right;
    if (merge.is_string() && view(merge).find(' ') != std::string_view::npos) {
      left = view(merge).substr(0, view(merge).find(' '));
      right = view(merge).substr(left.size() + 1);
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      left = view(merge[0]);
      right = view(merge[1]);
    } else {
      merges.item(rank).fail("must be two tokens");
    }
    const auto known = [&](std::string_view spelling) {
      const Token token = find(spelling);
      if (token == kNoToken) merges.item(rank).fail(Field::excerpt(spelling), " is not in the vocabulary");
      return token;
    };
    const Token first = known(left), second = known(right), result = known(concat(left, right));
    table.at(first, second) = {static_cast<int32_t>(rank), result};
  }

  void read_word_piece() {
    if (byte_level_) model_.refuse("WordPiece with ByteLevel");
    require_decoder("WordPiece");
    WordPiece& model = pipeline_.model.emplace<WordPiece>();
    model.unknown = pipeline_.unknown = unknown_token();
    const Field longest = model_["max_input_chars_per_word"];
    model.longest_word = longest.present() ? longest.number_below(INT32_MAX) : 100;
    const std::string prefix = model_["continuing_subword_prefix"].text_or("##");
    decoder_prefix_ = root_["decoder"]["prefix"].text_or(prefix.c_str());
    pipeline_.cleans_up = root_["decoder"]["cleanup"].flag_or(true);
    for (const auto& [spelling, token] : ids_) {
      add_to_trie(model.starts, spelling, token);
      if (spelling.starts_with(prefix))
        add_to_trie(model.continuations, spelling.substr(prefix.size()), token);
      piece(token) = text_of(spelling);
    }
  }

  // Of a token that is not spelt in bytes.
  Piece text_of(std::string_view spelling) const {
    if (decoder_prefix_ && spelling.starts_with(*decoder_prefix_))
      return {concat(spelling), concat(spelling.substr(decoder_prefix_->size()))};
    bool attached = false;
    for (const std::string_view start : {".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"}) {
      attached |= pipeline_.cleans_up && spelling.starts_with(start);
    }
    return {concat(spelling), concat(attached ? "" : " ", spelling)};
  }

  void read_added_token(const Field& entry) {
    const std::string& content = entry["content"].text();
    const Token token = entry["id"].number_below(kMostTokens);
    const bool special = entry["special"].flag_or(false) || entry["control"].flag_or(false);
    if (content.size() > kLongestToken) entry.fail("is longer than ", kLongestToken, " bytes");
    if (const Token known = find(content); known != kNoToken && known != token) {
      entry.fail("has the id ", token, ", but ", known, " in the vocabulary");
    }
    for (const char* option : {"single_word", "lstrip", "rstrip"}) {
      if (!special && entry[option].flag_or(false))
        entry.refuse(concat(option, " on a token that is not special"));
    }
    piece(token) = byte_level_ ? Piece{content, content} : text_of(content);
    piece(token).special = special;
    if (special) special_by_name_[content] = token;

    const bool normalized = entry["normalized"].flag_or(!special);
    std::string storage;
    const std::string_view spelling = normalized ? pipeline_.normalizer.apply(content, storage) : content;
    if (spelling.empty()) return;
    AddedTokens& added = normalized ? pipeline_.added_after_normalizing : pipeline_.added;
    add_to_trie(added.spellings, spelling, token);
    added.first_bytes.set(static_cast<uint8_t>(spelling[0]));
    added.any_ordinary |= !special;
  }

  // The post-processor says which tokens frame a text. Without one, their usual names do.
  void choose_special_tokens() {
    const auto choose = [&](Token given, std::initializer_list<const char*> names, Token fallback) {
      if (static_cast<size_t>(given) < pipeline_.pieces.size()) return given;
      for (const char* name : names) {
        if (special_by_name_.contains(name)) return special_by_name_[name];
      }
      return fallback;
    };
    const auto [before, after] = read_frame(root_["post_processor"]);
    const Token end = choose(
        after, {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", "<|end|>"}, kNoToken);
    if (end == kNoToken) return;
    const Token begin =
        choose(before, {"<|begin|>", "<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]"}, end);
    const Token separator = choose(kNoToken, {"<|separator|>", "<sep>", "[SEP]"}, end);
    pipeline_.special = {begin, separator, end};
    for (const Token token : {begin, separator, end}) piece(token).special = true;
  }

  Field root_, model_;
  Pipeline pipeline_;
  std::unordered_map<std::string_view, Token> ids_;
  std::map<std::string, Token> special_by_name_;
  std::optional<std::string> decoder_prefix_;
  bool byte_level_ = false;
  size_t trie_bytes_ = 0;
};

}  // namespace

Pipeline read_pipeline(std::string_view json) {
  const Field::Json root = parse_json_object(json, kFileLimits);
  return Reader(Field(root)).read();
}

}  // namespace dlm::tokenizer
