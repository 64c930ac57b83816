#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/device.h"

namespace dlm {

// Seconds on a clock that never goes back.
double now();

// Whose the arena's blocks were when the most bytes were in use. A block belongs to the op that first writes
// it, or that took it as scratch.
class MemoryLedger {
 public:
  void take(const void* block, int64_t bytes, std::string owner);
  void give_back(const void* block);
  // These name the block that holds `address`. `claim` leaves one alone that has an owner.
  void claim(const void* address, const char* op, const char* operand);
  void assign(const void* address, const char* owner);

  // The owner "" has what no op wrote, such as uploads.
  std::map<std::string, int64_t> at_peak();

 private:
  struct Block {
    int64_t bytes;
    std::string owner;
  };
  Block* find(const void* address) const;
  void remember_peak();

  std::map<uintptr_t, std::shared_ptr<Block>> live_;
  std::vector<std::shared_ptr<Block>> at_peak_;
  int64_t in_use_ = 0, peak_ = 0;
};

// While attached to a device, has it time each op, and adds up those times and the ops' work. An op that a
// kernel runs counts as part of that kernel.
class Profiler {
 public:
  struct Total {
    int64_t calls = 0;
    double seconds = 0, flops = 0, bytes = 0;
    DType arithmetic = DType::kF32;
  };
  struct Event {
    const char* op;
    std::string shapes;
    double start, seconds, flops, bytes;
    int64_t bytes_in_use;
  };
  // For one op alone. Each call is made `count` times, and then again until `seconds` have passed, and its
  // least time is kept. That spoils the results of an op that works in place.
  struct Repeats {
    int64_t count = 1;
    double seconds = 0;
    std::function<void()> before_each;  // not timed
  };

  Repeats repeats;
  size_t most_events = 0;

  // These two wait for the ops that are still queued. The totals are by op and shapes.
  using Totals = std::map<std::pair<std::string, std::string>, Total>;
  const Totals& totals() const;
  std::vector<Event>& events();
  void forget_times();

  MemoryLedger memory;
  double own_seconds = 0;    // spent on this bookkeeping
  Device* device = nullptr;  // the last that it was attached to

  // For the engine.
  void time(const char* name, const void* op, const std::function<void()>& call);
  void note_block(const void* block, int64_t bytes);

 private:
  struct Queued {
    Event event;
    DType arithmetic;
    std::function<double()> seconds;
  };
  std::function<double()> least_seconds(const std::function<void()>& call) const;
  void settle() const;

  mutable std::vector<Queued> queued_;
  mutable Totals totals_;
  mutable std::vector<Event> events_;
  mutable double busy_until_ = 0;
  const char* running_ = nullptr;
};

// Attaches a profiler for as long as it lives, in place of any other.
class ProfilerScope {
 public:
  ProfilerScope(Device& device, Profiler& profiler);
  explicit ProfilerScope(Device& device);  // attaches none
  ProfilerScope(const ProfilerScope&) = delete;
  ProfilerScope& operator=(const ProfilerScope&) = delete;
  ~ProfilerScope();

 private:
  Device& device_;
  Profiler* outer_;
};

// The range around one op, for the device's own tools.
class OpRange {
 public:
  OpRange(Device& device, const char* op) : device_(device) { device_.begin_range(op); }
  OpRange(const OpRange&) = delete;
  OpRange& operator=(const OpRange&) = delete;
  ~OpRange() { device_.end_range(); }

 private:
  Device& device_;
};

}  // namespace dlm
