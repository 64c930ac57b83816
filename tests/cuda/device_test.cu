// The CUDA device and the kernel headers. The same tests run under the emulator and on a GPU, where they
// show whether the emulator's reading of the PTX manual is the hardware's.

#include <numeric>

#include "engine/cuda/kernel.cuh"
#include "engine/cuda/upload_ring.h"
#include "engine/tensor.h"
#include "engine/tools/tuning.h"
#include "ops/matmul/matmul.h"
#include "tests/catch.h"

namespace dlm {
namespace {

struct Gpu {
  std::unique_ptr<Device> device = open_device("cuda");
  Cuda& gpu = static_cast<Cuda&>(*device);

  Tensor tensor(const std::vector<float>& values, int64_t cols, DType dtype = DType::kF32) {
    Tensor result(gpu, static_cast<int64_t>(values.size()) / cols, cols, dtype);
    write<float>(result, values);
    return result;
  }
};

// Whole numbers that bf16 holds exactly, in no pattern that a transposition would keep.
std::vector<float> small_integers(int count, int seed) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>((i * i * 7 + i * seed) % 61 - 30);
  return values;
}

std::vector<float> product_of(const std::vector<float>& a, const std::vector<float>& b, int size,
                              bool b_transposed) {
  std::vector<float> c(a.size());
  for (int i = 0; i < size * size; ++i) {
    for (int k = 0; k < size; ++k)
      c[i] += a[i / size * size + k] * b[b_transposed ? i % size * size + k : k * size + i % size];
  }
  return c;
}

struct alignas(16) Tiles {
  uint16_t a[16][16], b[16][16];
};

// C = A·B, or A·Bᵀ, for 16×16 matrices. Rows of A from `live_rows` on are filled with zeros.
__global__ void tile_product(View a, View b, bool b_transposed, int live_rows, View c) {
  auto& tiles = static_shared<Tiles>();
  const int lane = lane_index(), row = lane % 16, col = lane / 16 * 8;
  cp_async_16(&tiles.a[row][col], a.row<uint16_t>(row) + col, row < live_rows ? 16 : 0);
  cp_async_commit();
  cp_async_16(&tiles.b[row][col], b.row<uint16_t>(row) + col);
  cp_async_commit();

  uint32_t left[4], right[4];
  cp_async_wait<1>();
  __syncwarp();
  ldmatrix_x4(left, &tiles.a[row][col]);
  cp_async_wait<0>();
  __syncwarp();
  if (b_transposed) {
    ldmatrix_x4(right, &tiles.b[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8]);
  } else {
    ldmatrix_x4_trans(right, &tiles.b[row][col]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {1, 1, 1, 1};
    mma_bf16(sums, left, right[2 * half], right[2 * half + 1]);
    for (int i = 0; i < 4; ++i) c.put(lane / 4 + 8 * (i / 2), 8 * half + 2 * (lane % 4) + i % 2, sums[i] - 1);
  }
}

TEST_CASE_METHOD(Gpu, "cp.async, ldmatrix and mma multiply tiles", "[fragments]") {
  if (!gpu.has_fast_bf16()) return;
  const bool transposed = GENERATE(false, true);
  const int live_rows = GENERATE(16, 11);
  const std::vector<float> a = small_integers(256, 3), b = small_integers(256, 5);
  std::vector<float> expected = product_of(a, b, 16, transposed);
  std::fill(expected.begin() + 16 * live_rows, expected.end(), 0);
  const Tensor left = tensor(a, 16, DType::kBf16), right = tensor(b, 16, DType::kBf16), c(gpu, 16, 16);
  gpu.launch(tile_product, Blocks{1}, Threads{kWarp}, left, right, transposed, live_rows, c);
  CHECK(read<float>(c) == expected);
}

struct alignas(1024) Panels {
  uint16_t a[64][64], b[64][64];
};

// For 64×64 matrices, C = A·Bᵀ from shared memory alone, or A·B with A in registers.
__global__ void warpgroup_product(View a, View b, bool b_transposed, View c) {
  auto& panels = *dynamic_shared<Panels>();
  for (int piece = static_cast<int>(threadIdx.x); piece < 8 * 64; piece += 4 * kWarp) {
    const int row = piece / 8, col = piece % 8 * 8;
    cp_async_16(&panels.a[row][col ^ row % 8 * 8], a.row<uint16_t>(row) + col);
    cp_async_16(&panels.b[row][col ^ row % 8 * 8], b.row<uint16_t>(row) + col);
  }
  cp_async_commit();
  cp_async_wait<0>();
  show_to_wgmma();
  __syncthreads();

  const int row = 16 * warp_index() + lane_index() / 4, t = lane_index() % 4;
  float sums[8][4] = {};
#pragma unroll
  for (int k = 0; k < 64; k += 16) {
    uint32_t left[4];
#pragma unroll
    for (int r = 0; r < 4; ++r)
      left[r] = a.row_range(row + 8 * (r % 2), 1).row<uint32_t>(0)[k / 2 + t + 4 * (r / 2)];
    wgmma_begin();
    if (b_transposed) wgmma_transposed(sums, {panels.a[0], k}, {panels.b[0], k}, k > 0);
    if (!b_transposed) wgmma_add(sums, left, {panels.b[0], 64 * k});
    wgmma_commit();
    wgmma_wait<0>();
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    pin(sums[i / 4][i % 4]);
    c.put(row + 8 * (i % 4 / 2), 8 * (i / 4) + 2 * t + i % 2, sums[i / 4][i % 4]);
  }
}

TEST_CASE_METHOD(Gpu, "wgmma multiplies swizzled panels", "[fragments]") {
  if (!gpu.has_warpgroups()) return;
  const bool transposed = GENERATE(false, true);
  const std::vector<float> a = small_integers(4096, 3), b = small_integers(4096, 5);
  const Tensor left = tensor(a, 64, DType::kBf16), right = tensor(b, 64, DType::kBf16), c(gpu, 64, 64);
  gpu.launch(warpgroup_product, Blocks{1}, Threads{4 * kWarp}, SharedBytes{sizeof(Panels)}, left, right,
             transposed, c);
  CHECK(read<float>(c) == product_of(a, b, 64, transposed));
}

constexpr int kLaneResults = 9;

__global__ void exchange_lanes(View out) {
  const int lane = lane_index();
  int32_t* result = out.row<int32_t>(lane);
  result[0] = __shfl_sync(kAllLanes, lane, 3, 8);
  result[1] = __shfl_up_sync(kAllLanes, lane, 2, 16);
  result[2] = __shfl_down_sync(kAllLanes, lane, 5);
  result[3] = static_cast<int>(__shfl_xor_sync(kAllLanes, static_cast<long long>(lane) << 32, 9) >> 32);
  result[4] = static_cast<int>(__ballot_sync(kAllLanes, lane % 5 == 0));
  result[5] = __syncthreads_count(lane < 7);
  result[6] = lane < 16 ? __shfl_sync(0x0000FFFF, lane, 1) : __shfl_sync(0xFFFF0000, lane, 30);
  result[7] = warp_sum<4>(lane);
  result[8] = static_cast<int>(transpose_8x8(2 * lane | (2 * lane + 1) << 16));  // element i of 64 is i
}

TEST_CASE_METHOD(Gpu, "lanes shuffle and vote", "[fragments]") {
  const Tensor out(gpu, kWarp, kLaneResults, DType::kI32);
  gpu.launch(exchange_lanes, Blocks{1}, Threads{kWarp}, out);
  std::vector<int32_t> expected;
  for (int lane = 0; lane < kWarp; ++lane) {
    expected.insert(expected.end(), {lane / 8 * 8 + 3, lane % 16 < 2 ? lane : lane - 2,
                                     lane < 27 ? lane + 5 : lane, lane ^ 9, 0x42108421, 7, lane < 16 ? 1 : 30,
                                     lane / 4 * 16 + 6, (lane % 4 * 16 + lane / 4) * 0x10001 + (8 << 16)});
  }
  CHECK(read<int32_t>(out) == expected);
}

__global__ void __launch_bounds__(1024) reduce_block(View x, View out) {
  const float value = x.get(threadIdx.x), sum = block_sum(value), most = block_max(value);
  out.put(threadIdx.x, 0, sum * 100 + most);
}

TEST_CASE_METHOD(Gpu, "a block reduction gives every thread the result") {
  const int threads = GENERATE(32, 96, 1024);
  const std::vector<float> x = small_integers(threads, 11);
  const Tensor out(gpu, threads, 1);
  gpu.launch(reduce_block, Blocks{1}, Threads{threads}, tensor(x, 1), out);
  const float expected =
      std::accumulate(x.begin(), x.end(), 0.0F) * 100 + *std::max_element(x.begin(), x.end());
  CHECK(read<float>(out) == std::vector<float>(threads, expected));
}

__global__ void copy_rows(View from, View to) {
  const int64_t col = 8 * threadIdx.x;
  store8(to, blockIdx.x, col, load8(from, blockIdx.x, col));
}

TEST_CASE_METHOD(Gpu, "load8 and store8 handle tails, misalignment and sums") {
  const DType from_type = GENERATE(DType::kF32, DType::kBf16), to_type = GENERATE(DType::kF32, DType::kBf16);
  const int first = GENERATE(0, 3);
  const bool add = GENERATE(false, true);
  constexpr int kRows = 3, kStride = 24, kCols = 19;
  const std::vector<float> source = small_integers(kRows * kStride, 1);
  std::vector<float> expected = small_integers(kRows * kStride, 2);
  const Tensor from = tensor(source, kStride, from_type), to = tensor(expected, kStride, to_type);
  View target = to.col_range(first, kCols);
  target.add = add;
  gpu.launch(copy_rows, Blocks{kRows}, Threads{4}, from.col_range(first, kCols - 2), target);
  for (int i = 0; i < kRows * kStride; ++i) {
    const int col = i % kStride - first;
    if (col >= 0 && col < kCols) expected[i] = (add ? expected[i] : 0) + (col < kCols - 2 ? source[i] : 0);
  }
  CHECK(read<float>(to) == expected);
}

__global__ void reverse_through_shared(View x) {
  float* values = dynamic_shared<float>();
  for (int64_t i = threadIdx.x; i < x.rows; i += blockDim.x) values[i] = x.get(i);
  __syncthreads();
  for (int64_t i = threadIdx.x; i < x.rows; i += blockDim.x) x.put(i, 0, values[x.rows - 1 - i]);
}

TEST_CASE_METHOD(Gpu, "a launch may use more than 48 KiB of shared memory") {
  const std::vector<float> values = small_integers(15000, 1);
  const Tensor x = tensor(values, 1);
  gpu.launch(reverse_through_shared, Blocks{1}, Threads{64}, SharedBytes{values.size() * sizeof(float)}, x);
  CHECK(read<float>(x) == std::vector<float>(values.rbegin(), values.rend()));
}

TEST_CASE_METHOD(Gpu, "zeroing columns leaves their neighbours") {
  const Tensor x = tensor({1, 2, 3, 4, 5, 6}, 3);
  fill_zero(x.col_range(1, 1));
  CHECK(read<float>(x) == std::vector<float>{1, 0, 3, 4, 0, 6});
}

TEST_CASE_METHOD(Gpu, "uploads go round the pinned ring and free the host's buffer at once") {
  constexpr int64_t kBytes = UploadRing::kSlotBytes * 3 + 1000;
  std::vector<Tensor> tensors;
  std::string host;
  for (char letter : {'a', 'b', 'c'}) {
    host.assign(kBytes, letter).back() = '!';
    gpu.upload(tensors.emplace_back(gpu, kBytes / 4, 1).view().data, host.data(), kBytes);
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    gpu.download(host.data(), tensors[i].view().data, kBytes);
    const bool intact = host == std::string(kBytes - 1, static_cast<char>('a' + i)) + '!';
    CHECK(intact);
  }
}

TEST_CASE_METHOD(Gpu, "a product takes every layout, type and epilogue") {
  const DType operands = GENERATE(DType::kF32, DType::kBf16), results = GENERATE(DType::kF32, DType::kBf16);
  const int depth = GENERATE(0, 2);
  const bool saves = GENERATE(false, true);
  const Tensor a = tensor({1, 2, 3, 4}, 2, operands), b = tensor({1, 0, -1, 2, 1, 0}, 3, operands);
  const Tensor y = tensor({10, 10, 10, 20, 20, 20}, 3, results), p = zeros(gpu, 2, 3, results);
  View sum = y;
  sum.add = true;
  dispatch(gpu, Matmul{a.row_range(0, depth), true, b.row_range(0, depth), false, sum, tensor({1, 2, 3}, 3),
                       tensor({1, 1, 1, 0, 0, 0}, 3), Activation::kNone, saves ? p.view() : Out{}});
  using Values = std::vector<float>;
  CHECK(read<float>(y) == (depth > 0 ? Values{19, 16, 13, 31, 26, 21} : Values{12, 13, 14, 21, 22, 23}));
  if (saves) CHECK(read<float>(p) == (depth > 0 ? Values{7, 3, -1, 10, 4, -2} : Values(6)));
}

TEST_CASE("fp32 products use TF32 only when asked") {
  constexpr int kSide = 256;
  constexpr float kNeedsTwelveBits = 1 + 0x1p-12F;
  const bool tf32 = GENERATE(false, true);
  const std::unique_ptr<Device> device = open_device("cuda", {.tf32 = tf32});
  const Tensor x = upload(*device, std::vector<float>(kSide * kSide, kNeedsTwelveBits), kSide);
  const Tensor ones = upload(*device, std::vector<float>(kSide * kSide, 1), kSide);
  CHECK(read<float>(linear(x, ones))[0] == kSide * (tf32 && device->has_fast_bf16() ? 1 : kNeedsTwelveBits));
}

TEST_CASE_METHOD(Gpu, "running out of memory names the need and the remedy") {
  CHECK_THROWS_WITH(Tensor(gpu, 1 << 20, 1 << 20), Mentions("419430") && Mentions("lower train.micro_batch"));
  CHECK(read<float>(tensor({1, 2}, 1)) == std::vector<float>{1, 2});
}

TEST_CASE("a shape-only device takes no memory, and only checks its launches") {
  const std::unique_ptr<Device> device = open_device("cuda", {.shape_only = true});
  const Tensor huge(*device, 1 << 20, 1 << 20);
  auto& gpu = static_cast<Cuda&>(*device);
  gpu.launch(copy_rows, Blocks{1}, Threads{1}, huge, huge);
  CHECK_THROWS_WITH(gpu.launch(copy_rows, Blocks{1, 65536}, Threads{1}, huge, huge),
                    Mentions("past the limits"));
  CHECK_THROWS_WITH(
      gpu.launch(copy_rows, Blocks{1}, Threads{1}, SharedBytes{gpu.shared_limit() + 1}, huge, huge),
      Mentions("past the limits"));
  device->synchronize();
  CHECK(device->arena().peak() >= int64_t{4} << 40);
}

TEST_CASE("an upload cannot be recorded for replay, and the device goes on") {
  Tally tally;
  const bool counts = GENERATE(false, true);
  const auto device = open_device("cuda", {.shape_only = counts, .tally = counts ? &tally : nullptr});
  const Tensor x = zeros(*device, 1, 2);
  const std::vector<float> values{1, 2};
  if (device->arena().separates_tensors()) return;  // then nothing is recorded
  CHECK_THROWS_WITH(device->record([&] { write<float>(x, values); }), Mentions("cannot be recorded"));
  write<float>(x, values);
  if (!counts) CHECK(read<float>(x) == values);
}

TEST_CASE_METHOD(Gpu, "a site takes the variant that the tuning names, if it has it") {
  const auto taken = [&](const char* site, int count) {
    int result = -1;
    gpu.choose(site, count, [&](int variant) { result = variant; });
    return result;
  };
  CHECK(taken("a", 3) == 0);
  gpu.tuning = Tuning::everywhere(2);
  gpu.tuning->variants = {{"a", 1}, {"b", 3}};
  CHECK(std::vector{taken("a", 3), taken("b", 3), taken("c", 3), taken("c", 2)} == std::vector{1, 0, 2, 0});
}

TEST_CASE_METHOD(Gpu, "a GPU's identity has the memory that decides what ops keep") {
  CHECK_THAT(gpu.identity(), Mentions(concat(gpu.spare_bytes(DType::kBf16) * 16 >> 30, " GiB")));
}

TEST_CASE("a GPU that does not exist is bad input") {
  CHECK_THROWS_AS(open_device("cuda:99"), InputError);
  CHECK_THROWS_AS(open_device("cuda:first"), InputError);
}

}  // namespace
}  // namespace dlm
