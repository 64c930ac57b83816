#include "models/decoder/batch.h"

#include <algorithm>

namespace dlm {
namespace {

using Column = std::vector<int32_t>;

Column pick(const Column& values, const Column& rows, int width) {
  Column picked;
  for (const int64_t row : rows)
    picked.insert(picked.end(), &values[row * width], &values[row * width] + width);
  return picked;
}

// Where each of `rows` is in `kept`, which gains those that it lacks.
Column places_among(Column& kept, Column rows, size_t all_rows) {
  Column place(all_rows, -1);
  for (int32_t i = 0; i < std::ssize(kept); ++i) place[kept[i]] = i;
  for (int32_t& row : rows) {
    if (place[row] < 0) {
      place[row] = static_cast<int32_t>(kept.size());
      kept.push_back(row);
    }
    row = place[row];
  }
  return rows;
}

// Each sequence from its first output row on, or none if that saves less than its zeroing costs.
std::vector<Sequence> without_unread_queries(std::vector<Sequence> sequences, Column outputs) {
  constexpr int64_t kLeastRows = 32;
  std::ranges::sort(outputs);
  int64_t rows = 0, skipped = 0;
  for (Sequence& sequence : sequences) {
    const int32_t last = sequence.first_query + sequence.queries - 1;
    const auto output = std::ranges::lower_bound(outputs, sequence.first_query);
    const int32_t unread = (output == outputs.end() ? last : std::min(*output, last)) - sequence.first_query;
    rows += sequence.queries;
    skipped += unread;
    sequence.first_query += unread;
    sequence.queries -= unread;
  }
  if (skipped < std::max(kLeastRows, rows / 4)) sequences.clear();
  return sequences;
}

}  // namespace

Batch::Batch(Device& device, const MaskRule& rule, std::span<const Segment> segments, int32_t slot_size,
             Arrangement arrangement) {
  constexpr int64_t kColumns = 32;
  int64_t rows = 0;
  for (const Segment& segment : segments) rows += std::ssize(segment.clean) + segment.noisy + 1;
  Parcel parcel(device, kColumns * rows);
  fill(parcel, rule, segments, slot_size, arrangement);
  parcel.send();
}

Batch::Batch(Parcel& parcel, const MaskRule& rule, std::span<const Segment> segments, int32_t slot_size,
             Arrangement arrangement) {
  fill(parcel, rule, segments, slot_size, arrangement);
}

void Batch::fill(Parcel& parcel, MaskRule rule, std::span<const Segment> segments, int32_t slot_size,
                 Arrangement arrangement) {
  const auto [aligned, shifted] = arrangement;
  if (shifted) rule.clean_block = 1;
  std::vector<Sequence> sequences;
  Column rotation, side, token, latent, cache_row, ids, condition, predicting, noisy, predicted, denoised,
      before;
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
      const int32_t rank = is_noisy ? segment.noisy_start + i - clean : segment.cached + i;
      const int32_t position = segment.positions.empty() ? rank : segment.positions[i];
      side.push_back(aligned && position >= segment.prompt - 1 ? 1 : 0);
      rotation.push_back(position - side.back() * (segment.prompt - 1));
      token.push_back(!is_noisy               ? segment.clean[i]
                      : segment.shown.empty() ? kNoToken
                                              : segment.shown[i - clean]);
      const bool is_latent = token.back() == kNoToken;
      latent.push_back(is_latent ? static_cast<int32_t>(noisy.size()) : -1);
      condition.push_back(is_latent && !segment.conditions.empty() ? segment.conditions[i - clean]
                                                                   : latent.back() + 1);
      cache_row.push_back(first_key + segment.cached + i);
      ids.insert(ids.end(), {segment.example, 2 * position + (is_noisy ? 1 : 0)});
      if (is_latent) {
        noisy.push_back(first_row + i);
        if (shifted) {
          const bool leads = i == clean || (i - clean + segment.shift) % rule.group == 0;
          const int32_t row = leads ? position - 1 - segment.cached : i - 1;
          expect(!leads || (row >= 0 && row < clean), "a shifted latent lacks the clean row before it");
          before.push_back(first_row + row);
        }
        denoised.insert(denoised.end(), {segment.example, position});
      } else if (!is_noisy && i >= clean - segment.predictions) {
        predicting.push_back(first_row + i);
        predicted.insert(predicted.end(), {segment.example, position + 1});
      }
    }
  }
  Column kept = predicting;
  kept.insert(kept.end(), noisy.begin(), noisy.end());
  if (!before.empty()) {
    before.insert(before.begin(), predicting.begin(), predicting.end());
    const Column own = pick(latent, kept, 1);
    rows_before = RowIndex(parcel, places_among(kept, before, token.size()), slot_size == 0);
    own_rows = RowIndex(parcel, own, slot_size == 0);
  }

  mask = Mask(parcel, rule, sequences);
  const std::vector<Sequence> read = without_unread_queries(sequences, kept);
  last_mask = read.empty() ? mask : Mask(parcel, rule, read);
  // Calls on a KV cache then keep their shapes as the texts grow, and have no backward pass.
  constexpr int64_t kKeysAtATime = 256;
  const bool decodes = slot_size > 0;
  if (decodes)
    mask.view.most_keys = last_mask.view.most_keys =
        static_cast<int32_t>(round_up(mask.view.most_keys, kKeysAtATime));
  const auto index = [&](const Column& rows) { return RowIndex(parcel, rows, !decodes); };

  positions = parcel.add(rotation);
  if (aligned) sides = index(side);
  tokens = index(token);
  if (!noisy.empty()) latents = index(latent);
  if (std::ranges::any_of(segments, [](const Segment& segment) { return !segment.shown.empty(); })) {
    for (int32_t& number : latent) number = std::min(number, 0);
    masks = index(latent);
  }
  outputs = index(kept);
  if (decodes) cache_rows = index(cache_row);
  all_rows = {parcel.add(ids, 2), parcel.add(condition)};
  output_rows = {parcel.add(pick(ids, kept, 2), 2), parcel.add(pick(condition, kept, 1))};
  predicted.insert(predicted.end(), denoised.begin(), denoised.end());
  read_ids = parcel.add(predicted, 2);
  prediction_ids = read_ids.row_range(0, std::ssize(predicting));
  latent_ids = read_ids.row_range(std::ssize(predicting), std::ssize(noisy));
}

}  // namespace dlm
