#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "engine/op_description.h"

namespace dlm {

// Counts what a shape-only device is asked to do. An op's own kernels do what its description says, and write
// and read each byte of their scratch once, unless their host code states otherwise.
class Tally {
 public:
  struct Entry {
    const char* op;  // the outermost
    Work work;
    int64_t launches = 0, memsets = 0;
    bool replayed = false;  // the host did not queue them one by one
  };
  struct Counts {
    std::vector<Entry> entries;
    int64_t uploads = 0, reads = 0, replays = 0;
    double model_flops = 0;  // of the products that the ops describe, but for those under a paused tape
  };

  Counts counts;

  // For the engine.
  void run(Device& device, const char* name, const void* op, const std::function<void()>& call);
  void note_scratch(int64_t bytes);
  void note_memset(const View& view);

  // For a device and its kernels.
  void note_launch();
  void note_library_call(const Work& work);
  // The running op's work by that rule, with the scratch that it has taken so far.
  Work described() const;
  // Replaces the rule. Several statements add up.
  void state(const Work& work);
  // As Device::record.
  std::function<void()> record(const std::function<void()>& work);

 private:
  struct Running {
    const char* name;
    Work described;
    std::optional<Work> stated;
    int64_t launches = 0;
  };

  std::vector<Running> running_;  // the outermost first
};

}  // namespace dlm
