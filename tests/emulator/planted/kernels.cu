// Mistakes in device code.

#include "tests/emulator/planted/program.h"

namespace dlm::planted {
namespace {

// Every thread needs what `writer` wrote. Without the barrier it works if the writer happens to run first.
__global__ void broadcast(View x, View y, unsigned writer, bool barrier) {
  auto& tile = static_shared<Tile>();
  if (threadIdx.x == writer) tile.values[0] = x.get(0);
  if (barrier) __syncthreads();
  y.put(threadIdx.x, 0, tile.values[0]);
}

__global__ void swap_with_neighbour(View x, View y, bool barrier) {
  auto& tile = static_shared<Tile>();
  tile.values[threadIdx.x] = x.get(threadIdx.x);
  if (barrier) __syncwarp();
  y.put(threadIdx.x, 0, tile.values[threadIdx.x ^ 1]);
}

__global__ void barrier_in_branches(View x, View y, unsigned threads_in_first_branch) {
  if (threadIdx.x < threads_in_first_branch) {
    __syncthreads();
  } else {
    __syncthreads();
  }
  y.put(threadIdx.x, 0, x.get(threadIdx.x));
}

__global__ void shuffle_in_branch(View x, View y, int lanes_that_shuffle) {
  float value = x.get(threadIdx.x);
  if (lane_index() < lanes_that_shuffle) value = __shfl_sync(kAllLanes, value, 0);
  __syncthreads();
  y.put(threadIdx.x, 0, value);
}

// Only blocks below `blocks_that_write` fill their shared memory before reading it.
__global__ void through_shared(View x, View y, unsigned blocks_that_write) {
  float* values = dynamic_shared<float>();
  if (blockIdx.x < blocks_that_write) values[threadIdx.x] = x.get(threadIdx.x);
  y.put(threadIdx.x, 0, values[threadIdx.x]);
}

__global__ void vector_load(View x, View y, int first) {
  const float4 four = *reinterpret_cast<const float4*>(x.row<float>(first));
  y.put(threadIdx.x, 0, four.w);
}

__global__ void async_load(View x, View y, int first, bool wait) {
  auto& tile = static_shared<Tile>();
  if (threadIdx.x == 0) cp_async_16(tile.values, x.row<float>(first));
  cp_async_commit();
  if (wait) cp_async_wait<0>();
  __syncthreads();
  y.put(threadIdx.x, 0, tile.values[0]);
}

enum class Space { kGlobal, kShared, kLocal };

__device__ float* place_in(Space space, const View& global, Tile& local) {
  if (space == Space::kGlobal) return global.row<float>(0);
  return space == Space::kShared ? static_shared<Tile>().values : local.values;
}

__global__ void store_vector(View x, View y, Space space) {
  Tile local;
  if (threadIdx.x == 0) store8(place_in(space, y, local), 8, load8(x.row<float>(0), 8, 0));
  y.put(threadIdx.x, 0, 1);
}

__global__ void cached_load(View x, View y, Space space, bool overwrite) {
  Tile local{};
  y.put(threadIdx.x, 0, __ldg(place_in(space, x, local) + threadIdx.x));
  if (overwrite) x.put(threadIdx.x, 0, 2);
}

__global__ void count_atomically(View x, View y, Space space) {
  Tile local{};
  atomicOr(reinterpret_cast<int*>(place_in(space, x, local)), 0);
  y.put(threadIdx.x, 0, 1);
}

__global__ void async_between(View x, View y, Space to, Space from, int copies) {
  Tile local{};
  for (int i = 0; i < copies && threadIdx.x == 0; ++i)
    cp_async_16(place_in(to, y, local), place_in(from, x, local));
  cp_async_commit();
  cp_async_wait<0>();
  y.put(threadIdx.x, 0, 1);
}

__global__ void load_matrices(View x, View y, Space space, int lanes_in_first_branch, int lanes_that_stay) {
  Tile local{};
  uint32_t matrices[4];
  y.put(threadIdx.x, 0, 1);
  if (lane_index() >= lanes_that_stay) return;
  if (lane_index() < lanes_in_first_branch) {
    ldmatrix_x4(matrices, place_in(space, x, local));
  } else {
    ldmatrix_x4(matrices, place_in(space, x, local));
  }
}

struct LooseTile {
  float values[kCount];
};

template <class Shared>
__global__ void shared_vector(View /*x*/, View y) {
  auto& tile = static_shared<Shared>();
  if (threadIdx.x == 0) *reinterpret_cast<float4*>(tile.values) = make_float4(1, 1, 1, 1);
  __syncthreads();
  y.put(threadIdx.x, 0, tile.values[threadIdx.x % 4]);
}

__global__ void divide_fast(View x, View y, float size) {
  y.put(threadIdx.x, 0, __fdividef(size * x.get(threadIdx.x), size));
}

__global__ void through_integer(View x, View y, float scale) {
  y.put(threadIdx.x, 0, static_cast<float>(__float2ll_rn(scale * x.get(threadIdx.x))) / scale);
}

__global__ void shuffle_from(View x, View y, unsigned mask, int lane, int width) {
  const float value = x.get(threadIdx.x);
  y.put(threadIdx.x, 0, lane_index() < 16 ? __shfl_sync(mask, value, lane, width) : value);
}

const bool registered = add_programs({
    {"barrier-after-first-warp", [](Program& p) { p.run(broadcast, 0, !p.faulty); }},
    {"barrier-after-last-warp", [](Program& p) { p.run(broadcast, kCount - 1, !p.faulty); }},
    {"warp-barrier", [](Program& p) { p.run(swap_with_neighbour, !p.faulty); }},
    {"divergent-barrier", [](Program& p) { p.run(barrier_in_branches, p.faulty ? kWarp : kCount); }},
    {"divergent-shuffle", [](Program& p) { p.run(shuffle_in_branch, p.faulty ? 16 : kWarp); }},
    {"async-wait", [](Program& p) { p.run(async_load, 0, !p.faulty); }},

    {"read-past-tensor", [](Program& p) { p.run(copy_with_offsets, p.faulty, 0); }},
    {"write-past-tensor",
     [](Program& p) {
       p.fill_y_with(1);
       p.run(copy_with_offsets, 0, p.faulty);
     }},
    {"read-before-arena", [](Program& p) { p.run(copy_with_offsets, p.faulty ? -1 : 0, 0); }},
    {"async-past-tensor", [](Program& p) { p.run(async_load, p.faulty ? kCount : kCount - 4, true); }},
    {"past-shared",
     [](Program& p) {
       const SharedBytes shared{sizeof(Tile) - (p.faulty ? sizeof(float) : 0)};
       p.gpu.launch(through_shared, Blocks{1}, Threads{kCount}, shared, p.x, p.y, 1);
     }},
    {"dropped-tensor",
     [](Program& p) {
       const View x = p.x;
       if (p.faulty) p.x = {};
       p.gpu.launch(copy_with_offsets, Blocks{1}, Threads{kCount}, x, p.y, 0, 0);
     }},
    {"misaligned-vector", [](Program& p) { p.run(vector_load, p.faulty ? 1 : 4); }},
    {"misaligned-async", [](Program& p) { p.run(async_load, p.faulty ? 1 : 4, true); }},

    {"uninitialised-tensor",
     [](Program& p) {
       p.x = {};  // its ones are still there when the block is used again
       p.x = Tensor(p.gpu, kCount, 1);
       if (!p.faulty) write<float>(p.x, std::vector<float>(kCount, 1));
       p.run(copy_with_offsets, 0, 0);
     }},
    {"uninitialised-shared",
     [](Program& p) {
       p.gpu.launch(through_shared, Blocks{2}, Threads{kCount}, SharedBytes{sizeof(Tile)}, p.x, p.y,
                    p.faulty ? 1 : 2);
     }},

    {"too-new-instruction",
     [](Program& p) {
       p.faulty || p.gpu.has_fast_bf16() ? p.run(async_load, 0, true) : p.run(copy_with_offsets, 0, 0);
     }},

    {"store-to-shared", [](Program& p) { p.run(store_vector, p.faulty ? Space::kShared : Space::kGlobal); }},
    {"store-to-local", [](Program& p) { p.run(store_vector, p.faulty ? Space::kLocal : Space::kGlobal); }},
    {"ldg-from-shared",
     [](Program& p) { p.run(cached_load, p.faulty ? Space::kShared : Space::kGlobal, false); }},
    {"ldg-of-written", [](Program& p) { p.run(cached_load, Space::kGlobal, p.faulty); }},
    {"atomic-on-local",
     [](Program& p) { p.run(count_atomically, p.faulty ? Space::kLocal : Space::kShared); }},
    {"async-to-global",
     [](Program& p) { p.run(async_between, p.faulty ? Space::kGlobal : Space::kShared, Space::kGlobal, 1); }},
    {"async-from-shared",
     [](Program& p) { p.run(async_between, Space::kShared, p.faulty ? Space::kShared : Space::kGlobal, 1); }},
    {"async-twice",
     [](Program& p) { p.run(async_between, Space::kShared, Space::kGlobal, p.faulty ? 2 : 1); }},
    {"ldmatrix-from-global",
     [](Program& p) { p.run(load_matrices, p.faulty ? Space::kGlobal : Space::kShared, kWarp, kWarp); }},
    {"ldmatrix-in-branches",
     [](Program& p) { p.run(load_matrices, Space::kShared, p.faulty ? 16 : kWarp, kWarp); }},
    {"ldmatrix-without-lanes",
     [](Program& p) { p.run(load_matrices, Space::kShared, kWarp, p.faulty ? 16 : kWarp); }},
    {"misaligned-shared",
     [](Program& p) { p.run(p.faulty ? shared_vector<LooseTile> : shared_vector<Tile>); }},

    {"fast-division-range", [](Program& p) { p.run(divide_fast, p.faulty ? 0x1p127F : 0x1p126F); }},
    {"conversion-range", [](Program& p) { p.run(through_integer, p.faulty ? 0x1p63F : 0x1p62F); }},
    {"shuffle-outside-mask", [](Program& p) { p.run(shuffle_from, 0xFFFF, p.faulty ? 16 : 15, kWarp); }},
    {"shuffle-without-self", [](Program& p) { p.run(shuffle_from, p.faulty ? 0xFFFE : 0xFFFF, 1, kWarp); }},
    {"shuffle-width", [](Program& p) { p.run(shuffle_from, 0xFFFF, 1, p.faulty ? 12 : 16); }},
});

}  // namespace
}  // namespace dlm::planted
