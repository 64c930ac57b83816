// Parquet and Arrow, through pyarrow in a child process. A row's number is its line in messages.
#include <optional>

#include "data/child_process.h"
#include "data/readers/reading.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr const char* kScript =
#include "arrow_rows.h"
    ;

}  // namespace

void read_arrow(Input& input, Reading& reading) {
  std::optional<Spool> copy;  // these formats have their index at the end
  if (input.descriptor < 0) {
    copy.emplace(0);
    std::string block(kSampleBytes, 0);
    while (const size_t got = input.read(block.data(), block.size())) copy->write({block.data(), got});
  }
  ChildProcess python({"python3", "-c", kScript}, copy ? copy->descriptor() : input.descriptor);
  const std::string needs =
      input.name + ": Parquet and Arrow need python3 with pyarrow: python3 -m pip install pyarrow";
  if (!python.started()) throw InputError(needs);
  TextStream rows(input.name, [&](char* into, size_t size) {
    const size_t got = python.read(into, size);
    if (const auto failure = got < size ? python.failure() : std::nullopt) {
      throw InputError(failure->starts_with("ModuleNotFoundError")
                           ? needs
                           : concat(input.name, ": cannot read it as Parquet or Arrow: ", *failure));
    }
    return got;
  });
  read_json(rows, JsonLayout::kLines, reading);
}

}  // namespace dlm
