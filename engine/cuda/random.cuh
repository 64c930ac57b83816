#pragma once

#include "engine/cuda/kernel.cuh"
#include "engine/random.h"

namespace dlm {

// Stream::normal in fp32, for columns col to col + 7: two Philox blocks, four Box-Muller pairs.
__device__ __forceinline__ Float8 draw_normals(const Stream& stream, const In& ids, int64_t row,
                                               int64_t col) {
  const uint32_t example = ids.integer(row, 0), place = ids.integer(row, 1);
  const RandomBlock blocks[2] = {stream.block(example, place, col / 4),
                                 stream.block(example, place, col / 4 + 1)};
  Float8 normals;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float radius = sqrtf(-2 * logf(to_uniform(blocks[i / 4].word[i % 4])));
    float sine, cosine;
    sincospif(2 * to_uniform(blocks[i / 4].word[i % 4 + 1]), &sine, &cosine);
    normals[i] = radius * cosine;
    normals[i + 1] = radius * sine;
  }
  return normals;
}

}  // namespace dlm
