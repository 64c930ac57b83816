#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace dlm {

class Device;

// All of a device's tensor memory. A block goes to the lowest address where it fits, so the same requests
// give the same layout, and a shape-only run measures the peak of the real one.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  explicit Arena(Device& device) : device_(device) {}

  // With DLM_SEPARATE_TENSORS=1 every block is asked of the system and returned to it, so that a tool such as
  // compute-sanitizer knows where a tensor ends and when it has gone.
  bool separates_tensors() const;

  // Asks the system for `bytes` now. Without a reserve, or past it, the arena grows as it must.
  void reserve(int64_t bytes);
  void* take(int64_t bytes);
  void give_back(void* block, int64_t bytes);

  int64_t in_use() const { return in_use_; }
  int64_t peak() const;  // the furthest that blocks have reached, gaps included
  int system_requests() const { return static_cast<int>(chunks_.size()); }
  // The address and then the size of every gap. While these are the same, so is the layout of later blocks.
  std::vector<int64_t> free_ranges() const;

 private:
  struct Chunk {
    std::shared_ptr<void> memory;
    uintptr_t base;
    int64_t size, reached;
    std::map<int64_t, int64_t> gaps;  // offset to size
  };

  void add_chunk(int64_t bytes);

  Device& device_;
  std::vector<Chunk> chunks_;
  int64_t in_use_ = 0;
};

}  // namespace dlm
