#include "models/smoothie/canvas.h"

namespace dlm {
namespace {

constexpr MaskRule kSeeAll{MaskRule::kEverything};

}  // namespace

int Canvases::longest(int prompt) const {
  const int room = text.context - (text.conditional ? prompt : 1);
  return text.target_length > 0 ? std::min(room, text.target_length + 1) : room;
}

// A prompt is the begin token, the source and the separator, whose place the target's end token takes.
int Canvases::first(int prompt) const {
  return text.conditional && margin > 0 ? std::min(longest(prompt), prompt - 1 + margin) : longest(prompt);
}

// The sampler meets a target that overflows the first canvas on both. Training shows one of the two, at
// twice the weight.
std::pair<int, float> Canvases::in_training(const NumberedExample& example, const Stream& coins) const {
  const RowShape& shape = example.shape;
  expect(shape.target <= longest(shape.prompt), "a target is longer than the longest canvas");
  if (shape.target <= first(shape.prompt)) return {first(shape.prompt), 1};
  return {coins.below(2, example.number) == 0 ? first(shape.prompt) : longest(shape.prompt), 2};
}

TextRows::TextRows(Device& device, const std::vector<int32_t>& numbers, const std::vector<int32_t>& lengths) {
  std::vector<Sequence> sequences;
  std::vector<int32_t> places, owners, names;
  for (int32_t i = 0; i < std::ssize(lengths); ++i) {
    const auto first = static_cast<int32_t>(places.size());
    extents.push_back({first, lengths[i]});
    sequences.push_back({first, lengths[i], first, lengths[i], lengths[i]});
    for (int32_t place = 0; place < lengths[i]; ++place) {
      places.push_back(place);
      owners.push_back(i);
      names.insert(names.end(), {numbers[i], place});
    }
  }
  mask = Mask(device, kSeeAll, sequences);
  position = RowIndex(device, places);
  level = RowIndex(device, owners);
  ids = upload(device, names, 2);
}

void TextRows::attend_to(const std::vector<Extent>& sources) {
  std::vector<Sequence> crossing;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Extent own = extents[i], source = sources[i];
    crossing.push_back({own.first, own.count, source.first, source.count, source.count});
  }
  if (!crossing.empty()) source_mask = Mask(ids.device(), kSeeAll, crossing);
}

}  // namespace dlm
