#pragma once

#include "models/model.h"
#include "ops/attention/attention.h"
#include "ops/embedding/embedding.h"

namespace dlm {

// How many positions a text is given after a prompt of some length.
struct Canvases {
  const TextShape& text;
  int margin;  // ours: smoothie.canvas_margin

  int longest(int prompt) const;
  // With a margin, a text with no end on this shorter canvas is written again on the longest.
  int first(int prompt) const;
  // The one that training shows, and the weight of its loss.
  std::pair<int, float> in_training(const NumberedExample& example, const Stream& coins) const;
};

// The rows of a tensor that belong to one text.
struct Extent {
  int32_t first = 0, count = 0;
};

// Texts laid end to end, in each of which every position sees every other.
struct TextRows {
  // `numbers` name the texts' random draws. Text i is at noise level i.
  TextRows(Device& device, const std::vector<int32_t>& numbers, const std::vector<int32_t>& lengths);
  // Lets each text see its source's rows. With no sources it does nothing.
  void attend_to(const std::vector<Extent>& sources);

  std::vector<Extent> extents;
  Mask mask, source_mask;
  RowIndex position, level;  // of each row
  Tensor ids;                // the text's number, and the position
};

}  // namespace dlm
