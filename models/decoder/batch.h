#pragma once

#include <span>
#include <vector>

#include "data/tokenizer/tokenizer.h"
#include "ops/attention/attention.h"
#include "ops/embedding/embedding.h"

namespace dlm {

// One sequence's part of a forward pass: its clean tokens, then its noisy latents.
struct Segment {
  int32_t example = 0;  // names its random numbers
  std::span<const Token> clean;
  int32_t predictions = 0;                        // how many of the last clean rows predict the next token
  int32_t noisy = 0, noisy_start = 0, shift = 0;  // as in the mask's Sequence
  int32_t cached = 0;                             // clean tokens before these, whose keys are in the cache
  int32_t slot = 0;                               // which part of the cache
  std::span<const Token> shown;  // if given, each noisy row is one of these tokens, or a latent for kNoToken
  int32_t prompt = 1;            // the tokens before the target
  std::span<const int32_t> conditions;  // if given, each latent's row of the adaLN tables
  // If given, where each row stands in the text, the clean ones first. The mask still goes by the rows'
  // order.
  std::span<const int32_t> positions;
};

// What the ops need to know about each of a tensor's rows.
struct RowTags {
  Tensor ids;        // for dropout: the example, and 2·position + 1 if noisy
  Tensor condition;  // for adaLN: 0 if clean, else 1 + the latent's number, or what its segment gives
};

// Ours: how a network wants its rows.
struct Arrangement {
  // A prompt's separator takes the position of its begin token, so that target token i lies beside source
  // token i.
  bool aligned = false;
  // A latent is read from the row before it, which for a group's first is a clean row of the same pass. Clean
  // rows are causal.
  bool shifted = false;
};

// Segments laid end to end, as the index tensors of one forward pass. The network's output keeps only the
// rows that are read: every segment's predicting rows, then every segment's latents, and then any
// others that a shifted latent is read from.
struct Batch {
  // `slot_size` is the KV cache's, or 0 without one.
  Batch(Device& device, const MaskRule& rule, std::span<const Segment> segments, int32_t slot_size = 0,
        Arrangement arrangement = {});
  // The same, for whoever sends the parcel.
  Batch(Parcel& parcel, const MaskRule& rule, std::span<const Segment> segments, int32_t slot_size,
        Arrangement arrangement);

  Mask mask;
  Mask last_mask;  // for the last layer, which may leave out the queries before a segment's first output
  Tensor positions;
  RowIndex tokens;   // each row's token, or -1
  RowIndex latents;  // each row's latent, or -1
  RowIndex masks;    // if segments show tokens: 0 for each latent, or -1
  RowIndex sides;    // if aligned: 0 before the separator, and 1 from it on
  RowIndex outputs, cache_rows;
  // If shifted, for each predicting row and latent: the output row that it is read from, and its latent or
  // -1.
  RowIndex rows_before, own_rows;
  RowTags all_rows, output_rows;
  Tensor prediction_ids, latent_ids;  // the example, and the position of the token in question
  Tensor read_ids;                    // both of those

 private:
  void fill(Parcel& parcel, MaskRule rule, std::span<const Segment> segments, int32_t slot_size,
            Arrangement arrangement);
};

}  // namespace dlm
