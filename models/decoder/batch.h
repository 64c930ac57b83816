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
  bool has_levels = false;  // the latents among `shown` have noise levels, which masks do not

  int32_t rows() const { return static_cast<int32_t>(clean.size()) + noisy; }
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
  // `Transformer::batch_of` makes them. `cache_slot` is the KV cache's slot size, or 0 without a cache.
  Batch(Parcel& parcel, MaskRule rule, std::span<const Segment> segments, int32_t cache_slot,
        Arrangement arrangement);

  int32_t slot_size;
  Mask mask;
  Mask last_mask;  // for the last layer, which may leave out the queries before a segment's first output
  Tensor positions, angles;  // for RoPE
  RowIndex tokens;           // each row's token, or -1
  RowIndex latents;          // each row's latent, or -1
  RowIndex masks;            // if segments show tokens: 0 for each latent, or -1
  RowIndex sides;            // if aligned: 0 before the separator, and 1 from it on
  RowIndex outputs;          // absent if they are all the rows, in order
  RowIndex cache_rows;
  // If shifted, for each predicting row and latent: the output row that it is read from, and its latent or
  // -1.
  RowIndex rows_before, own_rows;
  RowTags all_rows, output_rows;
  Tensor prediction_ids, latent_ids;  // the example, and the position of the token in question
  Tensor read_ids;                    // both of those

 private:
  struct Row;
  using Rows = std::span<const Row>;
  using Column = std::vector<int32_t>;

  static std::vector<Row> rows_of(std::span<const Segment> segments);
  RowIndex index(Parcel& parcel, const Column& column) const { return {parcel, column, slot_size == 0}; }
  void fill_inputs(Parcel& parcel, Rows rows);
  void fill_outputs(Parcel& parcel, Rows rows, const Column& kept, int64_t predictions, int64_t noisy);
  void fill_masks(Parcel& parcel, const MaskRule& rule, std::span<const Segment> segments,
                  const Column& kept);
  void align(Parcel& parcel, Rows rows, Column& rotation);
  void shift(Parcel& parcel, Rows rows, int32_t group, Column& kept);
};

}  // namespace dlm
