#include <charconv>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "cli/command.h"
#include "cli/terminal.h"
#include "data/readers/text_stream.h"
#include "data/readers/unpack.h"
#include "data/tokenizer/tokenizer.h"
#include "engine/error.h"

namespace dlm {
namespace {

std::string unquote(const std::string& line) {
  const bool starts_string = trimmed(line).starts_with('"');
  const nlohmann::json text = starts_string ? nlohmann::json::parse(line, nullptr, false) : nlohmann::json();
  if (!text.is_string()) throw InputError("not a JSON string");
  return text.get<std::string>();
}

std::vector<Token> parse_ids(const std::string& line, int vocabulary) {
  std::vector<Token> tokens;
  std::istringstream words(line);
  for (std::string word; words >> word;) {
    Token token = kNoToken;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, token).ptr != end || token < 0 || token >= vocabulary) {
      throw InputError(concat("word ", tokens.size() + 1, " is not an id from 0 to ", vocabulary - 1));
    }
    tokens.push_back(token);
  }
  return tokens;
}

class Tokenize : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("file", path_, "Lines of text (default: standard input)");
    flags.add("--tokenizer", name_, "A tokenizer.json, a folder that holds one, or a Hugging Face model name",
              Flags::kRequired);
    flags.add("--decode", decode_, "Turn lines of ids back into text");
    flags.add("--quoted", quoted_, "Each text is a JSON string, so it may hold line breaks");
  }

  int run() override {
    const Tokenizer tokenizer = Tokenizer::load(name_);
    unpack_one(path_, [&](Input& file) { convert_lines(tokenizer, TextStream(file)); });
    return 0;
  }

 private:
  void convert_lines(const Tokenizer& tokenizer, TextStream input) const {
    constexpr size_t kBatchBytes = 1 << 16;  // printing flushes, which is too slow to do for each line
    std::string batch;
    for (std::string line; input.read_line(line);) {
      try {
        batch += convert(tokenizer, line);
      } catch (const InputError& error) {
        print_part(batch);
        input.fail(input.line() - 1, error.what());
      }
      batch += '\n';
      if (batch.size() >= kBatchBytes) print_part(std::exchange(batch, {}));
    }
    print_part(batch);
  }

  std::string convert(const Tokenizer& tokenizer, const std::string& line) const {
    if (!decode_) return format_tokens(quoted_ ? tokenizer.encode(unquote(line)) : tokenizer.encode(line));
    const std::string text = tokenizer.decode(parse_ids(line, tokenizer.size()));
    return quoted_ ? nlohmann::json(text).dump(-1, ' ', true) : one_line(text);
  }

  std::string path_ = "-", name_;
  bool decode_ = false, quoted_ = false;
};

const bool registered = add_command<Tokenize>(
    {"tokenize", "Print a line of token ids for each line of text, adding no special tokens",
     "echo 'Hello world' | dlm tokenize --tokenizer openai-community/gpt2"});

}  // namespace
}  // namespace dlm
