#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/kernel_table.h"
#include "engine/random.h"
#include "engine/tape.h"
#include "ops/check/sizes.h"

// One list of cases for each op drives its comparison with the reference device, its finite-difference check
// and its benchmark.
namespace dlm {

struct Range {
  float low = -1, high = 1;
};

// One run of a case on one device. Operands are seeded, and the same on every device.
class Trial {
 public:
  virtual ~Trial() = default;
  virtual Device& device() = 0;
  virtual DType compute() const = 0;  // fp32 or bf16

  // Operands whose gradients are checked. A parameter's is fp32 whatever its own type.
  virtual Tensor input(const char* name, int64_t rows, int64_t cols, DType dtype, Range range = {}) = 0;
  virtual Tensor parameter(const char* name, int64_t rows, int64_t cols, DType dtype, Range range = {}) = 0;
  virtual Tensor constant(int64_t rows, int64_t cols, DType dtype, Range range = {}) = 0;
  // A result to check. If it has a gradient, the backward pass starts from a random one.
  virtual void output(const char* name, const Tensor& result) = 0;
  // A result that is itself the root of the backward pass.
  virtual void loss(const char* name, const Tensor& total) = 0;

  static std::vector<int32_t> integers(int64_t count, int32_t least, int32_t most);
  static Stream stream() { return random_stream(7, Purpose::kCheck, 3); }
  // (example, row within it) for each row: the counters of its random numbers.
  Tensor row_ids(int64_t rows);
};

struct Case {
  std::string shape;
  std::function<void(Trial&)> run;
  bool large = false;         // at a full-size model's shape: run only when asked for
  bool true_gradient = true;  // false where the backward pass is deliberately not the derivative
};

struct OpCases {
  const char* op;
  std::vector<Case> (*list)();
  bool has_bf16 = true;
  Case (*sized)(Sizes&) = nullptr;  // at whatever sizes `dlm profile` is given
  std::string folder;               // in ops/, which names it too
};

bool add_cases(OpCases cases, const char* file = __builtin_FILE());
const std::vector<OpCases>& all_cases();
// The op of this name, or else the first in that folder, or else null.
const OpCases* find_cases(const std::string& op);
std::string op_names();

}  // namespace dlm
