// NCCL with one rank, which is all that a machine with one GPU can try.

#include "engine/ranks/ranks.h"

#include "engine/tensor.h"
#include "ops/copy/copy.h"
#include "tests/catch.h"

namespace dlm {
namespace {

// Hidden, since a machine need not have NCCL. `make gpu-check` asks for it by name.
TEST_CASE("NCCL starts, and a sum over one rank changes nothing", "[.nccl]") {
  const std::unique_ptr<Device> gpu = open_device("cuda");
  const std::unique_ptr<Reducer> reducer = open_reducer(*gpu, Ranks::alone());
  const std::vector<int32_t> integers = {7, -1, 1 << 30};
  const Tensor doubled = cast(upload(*gpu, std::vector{1.5f, -2.f}, 2), DType::kF32, 2);
  const Tensor narrow = upload(*gpu, integers, 3), wide(*gpu, 1, 3, DType::kI64);
  write<int32_t>(wide, integers);
  for (const Tensor& values : {doubled, narrow, wide}) reducer->start(values);
  reducer->finish();
  CHECK(read<float>(doubled) == std::vector{3.f, -4.f});
  CHECK(read<int32_t>(narrow) == integers);
  CHECK(read<int32_t>(wide) == integers);
}

}  // namespace
}  // namespace dlm
