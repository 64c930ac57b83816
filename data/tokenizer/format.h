#pragma once

#include <string>
#include <string_view>

#include "data/bounded_json.h"
#include "data/tokenizer/pipeline.h"

// Reads and writes tokenizer.json.
namespace dlm::tokenizer {

constexpr JsonLimits kFileLimits{.mebibytes = 64, .nesting = 16, .values = 5'000'000};
constexpr int kMostTokens = 1 << 20;
constexpr int kTokensBeforeMerges = 3 + 256;  // in a trained tokenizer: the special tokens, then the bytes

// Messages lack the file's name: the caller adds it.
Pipeline read_pipeline(std::string_view json);
std::string trained_json(const MergeList& merges);

}  // namespace dlm::tokenizer
