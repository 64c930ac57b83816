#pragma once

#include <span>

#include "train/recipe.h"

// Where each key applies: for which command, method, data and sampler.
namespace dlm {

// What a command is about to do with a recipe.
struct Use {
  bool trains = false, reads_data = false, writes_texts = false, makes_table = false, makes_shards = false;
  bool has_deadline = false;  // --minutes
};

// Why a key has no effect under this recipe, or nothing if it has one.
std::string why_idle(const std::string& key, const Recipe& recipe, const Use& use);

// Throws if the user gave a key that has no effect under any of these settings. Each must have the right
// `run.conditional`.
void expect_effect(std::span<const Recipe> settings, const Use& use);
inline void expect_effect(const Recipe& recipe, const Use& use) { expect_effect({&recipe, 1}, use); }

}  // namespace dlm
