#include "models/decoder/batch.h"

#include <algorithm>
#include <functional>

namespace dlm {
namespace {

using Column = std::vector<int32_t>;

template <class Items, class Value>
Column column_of(const Items& items, const Value& value) {
  Column column;
  column.reserve(items.size());
  for (const auto& item : items) column.push_back(std::invoke(value, item));
  return column;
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

struct Batch::Row {
  const Segment* segment;
  int32_t place;  // in its segment
  int32_t position;
  Token token;
  int32_t latent;  // its number, or -1

  int32_t noisy_place() const { return place - static_cast<int32_t>(segment->clean.size()); }
  bool is_noisy() const { return noisy_place() >= 0; }
  bool predicts() const { return !is_noisy() && noisy_place() >= -segment->predictions; }
  int32_t condition() const {
    if (!segment->shown.empty() && !segment->has_levels) return 0;
    return latent >= 0 && !segment->conditions.empty() ? segment->conditions[noisy_place()] : latent + 1;
  }
};

std::vector<Batch::Row> Batch::rows_of(std::span<const Segment> segments) {
  std::vector<Row> rows;
  int32_t latents = 0;
  for (const Segment& segment : segments) {
    int32_t place = 0;
    const auto add = [&](Token token, int32_t rank) {
      rows.push_back({&segment, place, segment.positions.empty() ? rank : segment.positions[place], token,
                      token == kNoToken ? latents++ : -1});
      ++place;
    };
    for (const Token token : segment.clean) add(token, segment.cached + place);
    for (int32_t i = 0; i < segment.noisy; ++i)
      add(segment.shown.empty() ? kNoToken : segment.shown[i], segment.noisy_start + i);
  }
  return rows;
}

Batch::Batch(Parcel& parcel, MaskRule rule, std::span<const Segment> segments, int32_t cache_slot,
             Arrangement arrangement)
    : slot_size(cache_slot) {
  const std::vector<Row> rows = rows_of(segments);
  Column rotation = column_of(rows, &Row::position), kept, noisy;
  for (int32_t n = 0; n < std::ssize(rows); ++n) {
    if (rows[n].predicts()) kept.push_back(n);
    if (rows[n].latent >= 0) noisy.push_back(n);
  }
  const int64_t predictions = std::ssize(kept);
  kept.insert(kept.end(), noisy.begin(), noisy.end());

  if (arrangement.aligned) align(parcel, rows, rotation);
  if (arrangement.shifted) rule.clean_block = 1;
  if (arrangement.shifted && !noisy.empty()) shift(parcel, rows, rule.group, kept);

  positions = parcel.add(rotation);
  fill_inputs(parcel, rows);
  fill_outputs(parcel, rows, kept, predictions, std::ssize(noisy));
  fill_masks(parcel, rule, segments, kept);
}

// Every method embeds tokens. Clock adds latents, the masked methods add masks, and a sampler has a cache.
void Batch::fill_inputs(Parcel& parcel, Rows rows) {
  tokens = index(parcel, column_of(rows, &Row::token));
  if (std::ranges::any_of(rows, [](const Row& row) { return row.latent >= 0; }))
    latents = index(parcel, column_of(rows, &Row::latent));
  if (std::ranges::any_of(rows, [](const Row& row) { return !row.segment->shown.empty(); }))
    masks = index(parcel, column_of(rows, [](const Row& row) { return std::min(row.latent, 0); }));
  const auto in_cache = [&](const Row& row) {
    return row.segment->slot * slot_size + row.segment->cached + row.place;
  };
  if (slot_size > 0) cache_rows = index(parcel, column_of(rows, in_cache));
}

void Batch::fill_outputs(Parcel& parcel, Rows rows, const Column& kept, int64_t predictions, int64_t noisy) {
  const auto tags_of = [&](Rows some) -> RowTags {
    Column ids;
    for (const Row& row : some)
      ids.insert(ids.end(), {row.segment->example, 2 * row.position + (row.is_noisy() ? 1 : 0)});
    return {parcel.add(ids, 2), parcel.add(column_of(some, &Row::condition))};
  };
  std::vector<Row> output;
  for (const int32_t n : kept) output.push_back(rows[n]);
  all_rows = output_rows = tags_of(rows);
  if (output.size() < rows.size() || !std::ranges::is_sorted(kept)) {
    outputs = index(parcel, kept);
    output_rows = tags_of(output);
  }
  Column ids;
  for (const Row& row : std::span(output).first(predictions + noisy))
    ids.insert(ids.end(), {row.segment->example, row.position + (row.is_noisy() ? 0 : 1)});
  read_ids = parcel.add(ids, 2);
  prediction_ids = read_ids.row_range(0, predictions);
  latent_ids = read_ids.row_range(predictions, noisy);
}

void Batch::fill_masks(Parcel& parcel, const MaskRule& rule, std::span<const Segment> segments,
                       const Column& kept) {
  std::vector<Sequence> sequences;
  int32_t first_row = 0;
  for (const Segment& segment : segments) {
    const int32_t rows = segment.rows(), keys = segment.cached + rows;
    expect(slot_size == 0 || keys <= slot_size, "a sequence has outgrown its part of the KV cache");
    sequences.push_back({first_row, rows, slot_size > 0 ? segment.slot * slot_size : first_row, keys,
                         keys - segment.noisy, segment.noisy_start, segment.shift});
    first_row += rows;
  }
  mask = Mask(parcel, rule, sequences);
  const std::vector<Sequence> read = without_unread_queries(sequences, kept);
  last_mask = read.empty() ? mask : Mask(parcel, rule, read);
  // Calls on a KV cache then keep their shapes as the texts grow.
  constexpr int64_t kKeysAtATime = 256;
  if (slot_size > 0)
    mask.view.most_keys = last_mask.view.most_keys =
        static_cast<int32_t>(round_up(mask.view.most_keys, kKeysAtATime));
}

// The rest is ours: see `Arrangement`.

void Batch::align(Parcel& parcel, Rows rows, Column& rotation) {
  const Column side =
      column_of(rows, [](const Row& row) { return row.position >= row.segment->prompt - 1 ? 1 : 0; });
  for (size_t n = 0; n < rows.size(); ++n) rotation[n] -= side[n] * (rows[n].segment->prompt - 1);
  sides = index(parcel, side);
}

// `kept` gains the rows that a latent is read from, if it lacks them.
void Batch::shift(Parcel& parcel, Rows rows, int32_t group, Column& kept) {
  own_rows = index(parcel, column_of(kept, [&](int32_t n) { return rows[n].latent; }));
  Column place(rows.size(), -1), before = kept;
  for (int32_t i = 0; i < std::ssize(kept); ++i) place[kept[i]] = i;
  for (int32_t& n : before) {
    if (const Row& row = rows[n]; row.latent >= 0) {
      const Segment& segment = *row.segment;
      const bool leads = row.noisy_place() == 0 || (row.noisy_place() + segment.shift) % group == 0;
      const int32_t source = leads ? row.position - 1 - segment.cached : row.place - 1;
      expect(!leads || (source >= 0 && source < std::ssize(segment.clean)),
             "a shifted latent lacks the clean row before it");
      n += source - row.place;
    }
    if (place[n] < 0) {
      place[n] = static_cast<int32_t>(kept.size());
      kept.push_back(n);
    }
    n = place[n];
  }
  rows_before = index(parcel, before);
}

}  // namespace dlm
