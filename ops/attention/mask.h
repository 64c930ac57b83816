#pragma once

#include "engine/view.h"

// A mask is a rule, never a matrix. A sequence's keys are its clean tokens, at positions 0, 1, ..., and then
// its noisy latents. Its queries are the last `queries` of those keys: all of them in training, and the new
// ones when the rest come from a KV cache.
//
//                   clean keys                           noisy keys
//   clean query     up to the end of its block           never
//   noisy query     the positions before its group       its own group
//
// A block starts where the noisy keys do, so that no token of a prompt sees one of the target.
namespace dlm {

struct MaskRule {
  static constexpr int32_t kEverything = 0;
  // 1 is causal. kEverything is an encoder, or cross-attention to any number of keys.
  int32_t clean_block = 1;
  int32_t group = 1;
};

// One row of an int32 tensor. Keys past `keys` are never read, so padding needs no mask of its own.
struct Sequence {
  int32_t first_query, queries;  // rows of q
  int32_t first_key, keys;       // rows of k and v
  int32_t clean;                 // how many of the keys are clean
  int32_t noisy_start = 0;       // the position of the first noisy key
  int32_t shift = 0;             // the first group lacks this many members on its left
};
constexpr int kSequenceColumns = sizeof(Sequence) / sizeof(int32_t);

// A query sees the keys [0, prefix) and [begin, end), counted from its sequence's first. That is at least
// one key. Within the clean queries, and within the noisy ones, none of the three ever decreases.
struct Visible {
  int32_t prefix, begin, end;

  DLM_HOST_DEVICE bool has(int32_t key) const { return key < prefix || (key >= begin && key < end); }
};

DLM_HOST_DEVICE inline int32_t block_end(const MaskRule& rule, const Sequence& sequence, int32_t position) {
  const int32_t size = rule.clean_block, lead = size - sequence.noisy_start % size;
  return ((position + lead) / size + 1) * size - lead;
}

DLM_HOST_DEVICE inline Visible visible_keys(const MaskRule& rule, const Sequence& sequence, int32_t query) {
  const int32_t own = sequence.keys - sequence.queries + query;
  if (own < sequence.clean) {
    if (rule.clean_block == MaskRule::kEverything) return {sequence.clean, 0, 0};
    const int32_t end = block_end(rule, sequence, own);
    return {end < sequence.clean ? end : sequence.clean, 0, 0};
  }
  const int32_t unclipped =
      (own - sequence.clean + sequence.shift) / rule.group * rule.group - sequence.shift;
  const int32_t first = unclipped > 0 ? unclipped : 0;
  const int32_t prefix = sequence.noisy_start + first, end = sequence.clean + unclipped + rule.group;
  return {prefix < sequence.clean ? prefix : sequence.clean, sequence.clean + first,
          end < sequence.keys ? end : sequence.keys};
}

// The mask as a kernel gets it.
struct MaskView {
  MaskRule rule;
  In sequences;
  int32_t most_queries, most_keys;  // no sequence has more
  int64_t keys, pairs;              // in all of them: a pair is a query and a key that it sees

  DLM_HOST_DEVICE const Sequence& sequence(int64_t index) const {
    return *reinterpret_cast<const Sequence*>(sequences.row<int32_t>(index));
  }
};

}  // namespace dlm
