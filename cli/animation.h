#pragma once

#include "cli/frames.h"

namespace dlm {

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
