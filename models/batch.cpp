#include "models/batch.h"

namespace dlm {
namespace {

using Column = std::vector<int32_t>;

Column pick(const Column& values, const Column& rows, int width) {
  Column picked;
  for (const int64_t row : rows)
    picked.insert(picked.end(), &values[row * width], &values[row * width] + width);
  return picked;
}

}  // namespace

Batch::Batch(Device& device, const MaskRule& rule, std::span<const Segment> segments, int32_t slot_size,
             bool aligned) {
  std::vector<Sequence> sequences;
  Column rotation, side, token, latent, cache_row, ids, condition, predicting, noisy, predicted, denoised;
  for (const Segment& segment : segments) {
    const auto first_row = static_cast<int32_t>(token.size()),
               clean = static_cast<int32_t>(segment.clean.size());
    const int32_t rows = clean + segment.noisy,
                  first_key = slot_size > 0 ? segment.slot * slot_size : first_row;
    expect(slot_size == 0 || segment.cached + rows <= slot_size,
           "a sequence has outgrown its part of the KV cache");
    sequences.push_back({first_row, rows, first_key, segment.cached + rows, segment.cached + clean,
                         segment.noisy_start, segment.shift});
    for (int32_t i = 0; i < rows; ++i) {
      const bool is_noisy = i >= clean;
      const int32_t position = is_noisy ? segment.noisy_start + i - clean : segment.cached + i;
      side.push_back(aligned && position >= segment.prompt - 1 ? 1 : 0);
      rotation.push_back(position - side.back() * (segment.prompt - 1));
      token.push_back(!is_noisy               ? segment.clean[i]
                      : segment.shown.empty() ? kNoToken
                                              : segment.shown[i - clean]);
      const bool is_latent = token.back() == kNoToken;
      latent.push_back(is_latent ? static_cast<int32_t>(noisy.size()) : -1);
      condition.push_back(latent.back() + 1);
      cache_row.push_back(first_key + segment.cached + i);
      ids.insert(ids.end(), {segment.example, 2 * position + (is_noisy ? 1 : 0)});
      if (is_latent) {
        noisy.push_back(first_row + i);
        denoised.insert(denoised.end(), {segment.example, position});
      } else if (!is_noisy && i >= clean - segment.predictions) {
        predicting.push_back(first_row + i);
        predicted.insert(predicted.end(), {segment.example, position + 1});
      }
    }
  }
  Column kept = predicting;
  kept.insert(kept.end(), noisy.begin(), noisy.end());

  mask = Mask(device, rule, sequences);
  positions = upload(device, rotation);
  if (aligned) sides = RowIndex(device, side);
  tokens = RowIndex(device, token);
  if (!noisy.empty()) latents = RowIndex(device, latent);
  outputs = RowIndex(device, kept);
  if (slot_size > 0) cache_rows = RowIndex(device, cache_row);
  all_rows = {upload(device, ids, 2), upload(device, condition)};
  output_rows = {upload(device, pick(ids, kept, 2), 2), upload(device, pick(condition, kept, 1))};
  prediction_ids = upload(device, predicted, 2);
  latent_ids = upload(device, denoised, 2);
}

}  // namespace dlm
