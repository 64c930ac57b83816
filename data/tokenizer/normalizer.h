#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dlm::tokenizer {

struct Normalizer {
  enum Step { kNfc, kNfd, kLowercase, kStripAccents, kBertClean, kBertSpaceIdeographs, kBertStripAccents };
  std::vector<Step> steps;

  // Returns `text` if it stays as it is, or else a view of `storage`.
  std::string_view apply(std::string_view text, std::string& storage) const;
};

}  // namespace dlm::tokenizer
