#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "engine/tensor.h"

// What tools know about one call of an op: the profiler counts its work from this, and a port's missing ops
// are carried to the CPU by it. An op's glue describes each of its structs:
//
//   OpDescription describe_forward(Device&, const SwigluForward& op) {
//     return {.reads = {{"x", op.x}}, .writes = {{"y", op.y}}, .flops = 5.0 * op.y.size()};
//   }
//   const bool described = describe_ops<describe_forward, describe_backward>();
namespace dlm {

// What some launches do. A cost model has a rate for each kind.
struct Work {
  enum Kind { kRows, kProducts, kAttention, kHead };

  Kind kind = kRows;
  double flops = 0, bytes = 0;  // with what is computed twice, and with scratch
  DType arithmetic = DType::kF32;
  double instructions = 0;  // of a kernel that these limit
};

struct Operand {
  // `member` is the view inside the op's struct, not a copy. `count` is for a table that is used in part.
  Operand(const char* label, const View& member, int64_t count = -1)
      : name(label), view(&member), touched(count < 0 ? member.size() : count) {}

  const char* name;
  const View* view;
  int64_t touched;  // elements
};

struct OpDescription {
  std::vector<Operand> reads;    // In
  std::vector<Operand> writes;   // Out and Accum
  std::vector<Operand> updates;  // InOut
  // What the formulas need: nothing that a mask hides or a kernel computes twice. An exp counts as one.
  double flops = 0;
  DType arithmetic = DType::kF32;  // of the products among them

  // A softmax of large scores, whose results two right kernels may round far apart.
  bool amplifies_rounding = false;
  // For an operand in a layout of the device's own. The op that makes it is never run for another device.
  // An op that reads it puts the CPU's layout into the CPU's copy of its struct, and returns that memory.
  bool makes_own_layout = false;
  Tensor (*lay_out_for)(Device& cpu, void* op) = nullptr;

  // The rate of its formulas, for a forecast that has no GPU's kernels to count.
  Work::Kind kind = Work::kRows;
  // What `dlm trace` says of it. Numbers of equations are the papers'.
  const char* equation = "";
  const char* backward_equation = nullptr;  // of an op that serves both passes
  const char* place = "";                   // in a model, if that is always the same

  // Filled in by `describe`.
  size_t struct_size = 0;  // 0 if the op has no description
  const char* file = "";   // of its glue

  // The least traffic: each element once, or twice if it is both read and written.
  double bytes() const;
  // Of the main operands, such as "x 64×128, y 64×64".
  std::string shapes() const;
};

// Lists only the operands that are present and not empty. May read the device's memory.
OpDescription describe(Device& device, const char* name, const void* op);

void add_description(const char* name, size_t struct_size, const char* file,
                     OpDescription (*describe)(Device&, const void*));

template <auto kDescribe, class Op>
void describe_op(OpDescription (* /*signature*/)(Device&, const Op&), const char* file) {
  static_assert(std::is_trivially_copyable_v<Op>);
  add_description(Op::kName, sizeof(Op), file, [](Device& device, const void* op) {
    return kDescribe(device, *static_cast<const Op*>(op));
  });
}

template <auto... kDescriptions>
bool describe_ops(const char* file = __builtin_FILE()) {
  (describe_op<kDescriptions>(kDescriptions, file), ...);
  return true;
}

}  // namespace dlm
