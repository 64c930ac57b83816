#pragma once

#include <string>
#include <vector>

#include "sample/sampler.h"

namespace dlm {

// Decodes a text one token at a time. The pieces are whole characters, and with `rest` they join up to what
// the tokenizer makes of all the tokens.
class Detokenizer {
 public:
  explicit Detokenizer(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // What follows goes on from this prompt, whose own text is not given.
  void start_after(std::span<const Token> prompt);
  std::string next(Token token);
  std::string rest() const;

 private:
  Tokenizer tokenizer_;
  std::vector<Token> recent_;  // from the last token that completed a character
  std::string given_;          // of their text
};

// What one call did to a text, in words: the stream, the animation and the report's replay all read these.
struct Frame {
  struct Guess {
    std::string text;  // never empty: masks and end tokens have symbols
    float noise, confidence;
  };

  int calls = 0;
  std::vector<std::string> committed;  // a piece for each token that this call committed
  int accepted = -1;                   // after a verification: how many of those were drafted
  std::string rejected;                // and the drafted token that the last one replaced, if any
  std::vector<Guess> guesses;          // for the positions that follow
  bool is_last = false;
};

// Follows one draft through its calls, as far as its end token or its limit of length.
class FrameReader {
 public:
  explicit FrameReader(const Tokenizer& tokenizer) : text_(tokenizer), end_(tokenizer.ends().front()) {}

  // With what was committed since the last frame.
  Frame commits(const Draft& draft);
  // The same, and the guesses.
  Frame whole(const Draft& draft);

 private:
  void begin(const Draft& draft);
  std::string spell(const Guess& guess, Token previous, Detokenizer& text) const;

  Detokenizer text_;
  Token end_;
  int taken_ = 0;
};

// One sample as it is denoised, on stderr. A terminal gets a picture that is redrawn in place; anything else
// gets a line for each call.
class Animation {
 public:
  // `lead` stands before the text. `pace` is the seconds for which a frame is held on a terminal.
  Animation(std::string lead, std::string sampler, double pace);
  Animation(const Animation&) = delete;
  Animation& operator=(const Animation&) = delete;
  ~Animation();  // erases the picture

  void show(const Frame& frame);
  std::string status() const;

 private:
  struct Span {
    std::string text, style;  // the style is the parameters of an SGR sequence
  };

  std::vector<Span> news(const Frame& frame) const;
  void draw(const std::vector<Span>& news) const;
  void log(const std::vector<Span>& news) const;

  std::string text_, sampler_;
  double pace_, due_ = 0;
  bool redraws_, coloured_;
  int calls_ = 0, tokens_ = 0, accepted_ = 0, rejected_ = 0;
};

}  // namespace dlm
