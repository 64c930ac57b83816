#include "data/tokenizer.h"

#include <charconv>

#include "data/files.h"
#include "data/tokenizer/format.h"
#include "data/tokenizer/hub.h"
#include "data/tokenizer/model_folder.h"
#include "engine/error.h"

namespace dlm {

struct Tokenizer::Model {
  std::string origin, json;
  tokenizer::Pipeline pipeline;
};

Tokenizer Tokenizer::load(const std::string& name) {
  const std::optional<std::string> made = tokenizer::json_from_vocabulary(name);
  const std::string origin = made ? name : tokenizer::locate(name);
  const Tokenizer found = made ? parse(*made, origin) : parse(map_file(origin).bytes, origin);
  return found.model_->pipeline.special ? found
                                        : parse(tokenizer::with_configured_frame(found.json(), name), origin);
}

Tokenizer Tokenizer::parse(std::string_view json, const std::string& origin) {
  try {
    tokenizer::Pipeline pipeline = tokenizer::read_pipeline(json);
    Tokenizer parsed;
    parsed.model_ = std::make_shared<Model>(Model{origin, std::string(json), std::move(pipeline)});
    return parsed;
  } catch (const InputError& error) {
    throw InputError(concat(origin, ": ", error.what()));
  }
}

Tokenizer Tokenizer::train(std::span<const std::string> texts, int vocabulary) {
  constexpr int kLeast = tokenizer::kTokensBeforeMerges, kMost = tokenizer::kMostTokens;
  if (vocabulary < kLeast || vocabulary > kMost) {
    throw InputError(concat("a vocabulary of ", vocabulary, " tokens cannot be trained: it needs at least ",
                            kLeast, " (the bytes and 3 special tokens) and at most ", kMost));
  }
  return parse(tokenizer::trained_json(tokenizer::train_merges(texts, vocabulary - kLeast)),
               "the trained tokenizer");
}

std::vector<Token> Tokenizer::encode(std::string_view text) const { return model_->pipeline.encode(text); }
std::string Tokenizer::decode(std::span<const Token> tokens) const { return model_->pipeline.decode(tokens); }
int Tokenizer::size() const { return static_cast<int>(model_->pipeline.pieces.size()); }
Token Tokenizer::unknown() const { return model_->pipeline.unknown; }
const std::string& Tokenizer::json() const { return model_->json; }

SpecialTokens Tokenizer::special() const {
  const std::optional<SpecialTokens>& special = model_->pipeline.special;
  if (special) return *special;
  throw InputError(model_->origin +
                   ": no special token can end a text; add one named <|endoftext|>, or name one as eos_token "
                   "in tokenizer_config.json");
}

std::string format_tokens(std::span<const Token> tokens) {
  constexpr size_t kWidest = sizeof "-2147483648";
  std::string text(tokens.size() * kWidest, ' ');
  char* next = text.data();
  for (const Token token : tokens) next = std::to_chars(next, next + kWidest, token).ptr + 1;
  text.resize(tokens.empty() ? 0 : next - 1 - text.data());
  return text;
}

}  // namespace dlm
