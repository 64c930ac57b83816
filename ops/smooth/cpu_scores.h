#pragma once

#include <cfloat>

#include "engine/cpu/simd_random.h"
#include "ops/matmul/cpu_tile.h"
#include "ops/smooth/smooth.h"

// What lies between the two products. Each row has a lane to itself, so nothing is summed across lanes, and
// the four normals of a Philox block are four vectors as they come.
namespace dlm::DLM_SIMD::smoothing {

constexpr int64_t kTileTokens = 256;

// One vector of rows in a tile of scores: token first + j is at scores + j·kPanel. It has room for
// kTileTokens, whatever `tokens` is.
struct Column {
  float* scores;
  int32_t first, tokens;

  DLM_INLINE Floats get(int64_t j) const { return load(scores + j * kPanel); }
  DLM_INLINE void put(int64_t j, Floats values) const { store(scores + j * kPanel, values); }
};

// The score terms of up to kLanes rows. The other lanes hold zeros.
class LaneScores {
 public:
  LaneScores() = default;
  LaneScores(const Smooth& op, int64_t first_row, int rows) {
    const auto& terms = op.scores;
    for (int lane = 0; lane < rows; ++lane) {
      const int64_t n = first_row + lane;
      keep_[lane] = op.mix(n, kMixKeep);
      weight_[lane] = op.mix(n, kMixWeight);
      if (op.query_half_norms) half_norm_[lane] = op.query_half_norms.get(n);
      if (terms.token) token_[lane] = terms.token.integer(n);
      if (terms.state) state_[lane] = terms.state.row<float>(op.slot(n));
      if (!terms.ids) continue;
      spread_[lane] = op.mix(n, kMixSpread);
      example_[lane] = terms.ids.integer(n, 0);
      position_[lane] = terms.ids.integer(n, 1);
      step_[lane] = op.stream(n).step;
      noisy_ = noisy_ || spread_[lane] != 0;
    }
  }

  // With a query, the column comes holding query·E[v].
  void fill(const Smooth& op, Column column) const {
    if (op.scores.query) {
      const float* half_norms = op.table.half_norms.row<float>(column.first);
      for (int32_t j = 0; j < column.tokens; ++j)
        column.put(j, weight_ * (column.get(j) - half_norms[j] - half_norm_));
    } else {
      const Floats hit = op.scores.token ? weight_ : Floats{};
      for (int32_t j = 0; j < column.tokens; ++j) column.put(j, token_ == column.first + j ? hit : -hit);
    }
    if (noisy_) add_noise(op.scores.stream, column);
    if (op.scores.state) exchange_with_state(column);
  }

 private:
  // The uniforms of eight tokens, with a step for each lane.
  DLM_INLINE void draw_uniforms(Stream keys, uint32_t first, Floats* uniforms) const {
    std::array blocks{RandomBlocks{{Words{} + first / 4, position_, example_, step_}},
                      RandomBlocks{{Words{} + (first / 4 + 1), position_, example_, step_}}};
    scramble(keys, blocks);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) uniforms[i] = to_uniforms(blocks[i / 4].word[i % 4]);
  }

  // Each stage of Box-Muller is a long chain of dependent operations. In a short loop of its own, the
  // processor overlaps the chains of several tokens.
  void add_noise(Stream keys, Column column) const {
    Floats draws[kTileTokens];
    for (int32_t j = 0; j < column.tokens; j += 8) draw_uniforms(keys, column.first + j, draws + j);
    for (int32_t j = 0; j < column.tokens; j += 2) draws[j] = -2 * log(draws[j]);
    for (int32_t j = 0; j < column.tokens; j += 2) {
      const Floats radius = spread_ * sqrt(draws[j]);
      const Direction unit = direction(draws[j + 1]);
      column.put(j, fma(radius, unit.cos, column.get(j)));
      column.put(j + 1, fma(radius, unit.sin, column.get(j + 1)));
    }
  }

  // The state has its tokens side by side, so a square of it is transposed on the way in and on the way out.
  void exchange_with_state(Column column) const {
    for_lanes(column.tokens, [&](int64_t j, int count) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = keep_[lane] != 0 ? load(state_[lane] + column.first + j, count) : Floats{};
      interleave(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = fma(keep_, square[i], column.get(j + i));
        column.put(j + i, square[i]);
      }
      interleave(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        if (state_[lane] != nullptr) store(state_[lane] + column.first + j, square[lane], count);
      }
    });
  }

  Floats keep_{}, weight_{}, spread_{}, half_norm_{};
  Ints token_{};
  Words example_{}, position_{}, step_{};
  float* state_[kLanes] = {};
  bool noisy_ = false;
};

// The softmax of one vector of rows, over the tokens so far.
struct Running {
  Floats largest = splat(-FLT_MAX), mass{};  // mass = Σ exp(score - largest)
  Ints token{};                              // the first with the largest score

  // Both return the factor by which sums of the earlier weights shrink.
  Floats raise(Column column) {
    Floats top = largest;
    Ints best = token, candidate = Ints{} + column.first;
    for (int32_t j = 0; j < column.tokens; ++j, candidate += 1) {
      best = column.get(j) > top ? candidate : best;
      top = max(column.get(j), top);
    }
    return raise(top, best);
  }
  Floats raise(Floats top, Ints its_token) {
    const Floats before = largest;
    token = top > largest ? its_token : token;
    largest = max(top, largest);
    const Floats shrink = exp(before - largest);
    mass *= shrink;
    return shrink;
  }

  // Turns scores, none above the largest, into weights.
  void weigh(Column column) {
    const Floats top = largest;
    Floats added{};
    for (int32_t j = 0; j < column.tokens; ++j) {
      const Floats weight = exp(column.get(j) - top);
      column.put(j, weight);
      added += weight;
    }
    mass += added;
  }
};

}  // namespace dlm::DLM_SIMD::smoothing
