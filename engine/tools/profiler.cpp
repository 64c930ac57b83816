#include "engine/tools/profiler.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "engine/op_description.h"

namespace dlm {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void MemoryLedger::take(const void* block, int64_t bytes, std::string owner) {
  live_[reinterpret_cast<uintptr_t>(block)] = std::make_shared<Block>(Block{bytes, std::move(owner)});
  in_use_ += bytes;
}

void MemoryLedger::give_back(const void* block) {
  const auto found = live_.find(reinterpret_cast<uintptr_t>(block));
  if (found == live_.end()) return;
  remember_peak();
  in_use_ -= found->second->bytes;
  live_.erase(found);
}

void MemoryLedger::claim(const void* address, const char* op, const char* operand) {
  Block* block = find(address);
  if (block != nullptr && block->owner.empty()) block->owner = concat(op, ": ", operand);
}

void MemoryLedger::assign(const void* address, const char* owner) {
  if (Block* block = find(address)) block->owner = owner;
}

std::map<std::string, int64_t> MemoryLedger::at_peak() {
  remember_peak();
  std::map<std::string, int64_t> owners;
  for (const auto& block : at_peak_) owners[block->owner] += block->bytes;
  return owners;
}

MemoryLedger::Block* MemoryLedger::find(const void* address) const {
  const auto place = reinterpret_cast<uintptr_t>(address);
  const auto after = live_.upper_bound(place);
  if (after == live_.begin()) return nullptr;
  const auto& [first, block] = *std::prev(after);
  return place < first + block->bytes ? block.get() : nullptr;
}

void MemoryLedger::remember_peak() {
  if (in_use_ <= peak_) return;
  peak_ = in_use_;
  at_peak_.clear();
  for (const auto& [address, block] : live_) at_peak_.push_back(block);
}

void Profiler::time(const char* name, const void* op, const std::function<void()>& call) {
  constexpr size_t kMostQueued = 4096;
  if (running_ != nullptr || device->shape_only()) return call();
  if (queued_.size() == kMostQueued) settle();
  const double entered = now();
  const OpDescription description = describe(*device, name, op);
  for (const auto* results : {&description.writes, &description.updates}) {
    for (const Operand& result : *results) memory.claim(result.view->data, name, result.name);
  }
  Event event{
      name, description.shapes(), 0, 0, description.flops, description.bytes(), device->arena().in_use()};
  event.start = now();
  own_seconds += event.start - entered;

  running_ = name;
  try {
    queued_.push_back({std::move(event), description.arithmetic, least_seconds(call)});
  } catch (...) {
    running_ = nullptr;
    throw;
  }
  running_ = nullptr;
}

std::function<double()> Profiler::least_seconds(const std::function<void()>& call) const {
  if (repeats.count == 1 && repeats.seconds == 0 && !repeats.before_each) return device->time(call);
  const double end = now() + repeats.seconds;
  double least = INFINITY;
  for (int64_t repeat = 0; repeat < repeats.count || now() < end; ++repeat) {
    if (repeats.before_each) repeats.before_each();
    least = std::min(least, device->time(call)());
  }
  return [least] { return least; };
}

// An op starts when it has been queued, and the one before it has ended.
void Profiler::settle() const {
  for (auto& [event, arithmetic, seconds] : std::exchange(queued_, {})) {
    event.seconds = seconds();
    event.start = std::max(event.start, busy_until_);
    busy_until_ = event.start + event.seconds;
    Total& total = totals_[{event.op, event.shapes}];
    total = {total.calls + 1, total.seconds + event.seconds, total.flops + event.flops,
             total.bytes + event.bytes, arithmetic};
    if (events_.size() < most_events) events_.push_back(std::move(event));
  }
}

const Profiler::Totals& Profiler::totals() const {
  settle();
  return totals_;
}

std::vector<Profiler::Event>& Profiler::events() {
  settle();
  return events_;
}

void Profiler::forget_times() {
  settle();
  totals_.clear();
  events_.clear();
  own_seconds = 0;
}

void Profiler::note_block(const void* block, int64_t bytes) {
  memory.take(block, bytes, running_ != nullptr ? concat(running_, ": scratch") : "");
}

ProfilerScope::ProfilerScope(Device& device)
    : device_(device), outer_(std::exchange(device.profiler, nullptr)) {}

ProfilerScope::ProfilerScope(Device& device, Profiler& profiler) : ProfilerScope(device) {
  device.profiler = &profiler;
  profiler.device = &device;
}

ProfilerScope::~ProfilerScope() { device_.profiler = outer_; }

}  // namespace dlm
