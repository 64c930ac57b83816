// Counts what a GPU's memory system would make of the kernels' accesses. The kernels are compiled with g++'s
// out-of-line address checks, whose callbacks are defined here in place of a sanitizer's.
//
// The n-th access that each lane of a warp makes at one site, between two points where the lanes meet, is
// taken to be one request. As the program ends, a line for each kernel and site goes to stderr.

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "engine/view.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"

namespace dlm::emulator {
namespace {

constexpr size_t kLanes = 32, kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

struct Access {
  uintptr_t address = 0;
  size_t bytes = 0;  // 0 for a lane that takes no part
};
using Request = std::array<Access, kLanes>;

struct Cost {
  int64_t taken = 0, least = 0;
};

// Global memory moves whole sectors.
Cost sectors(Request request) {
  std::sort(request.begin(), request.end(),
            [](const Access& a, const Access& b) { return a.address < b.address; });
  int64_t taken = 0, bytes = 0;
  uintptr_t covered = 0;
  for (const auto& [address, size] : request) {
    const uintptr_t first = std::max(address, covered), end = address + size;
    if (end <= first) continue;
    taken += ceil_div(end, kSectorBytes) -
             std::max<int64_t>(first / kSectorBytes, ceil_div(covered, kSectorBytes));
    bytes += end - first;
    covered = end;
  }
  return {taken, ceil_div(bytes, kSectorBytes)};
}

// Shared memory serves as many lanes at a time as could ask for 128 bytes, and takes a pass for each distinct
// word that they want of its busiest bank.
Cost passes(const Request& request) {
  size_t widest = kBankBytes;
  for (const Access& access : request) widest = std::max(widest, access.bytes);
  const size_t together = std::max<size_t>(kBanks * kBankBytes / widest, 1);
  Cost cost;
  for (size_t first = 0; first < kLanes; first += together) {
    std::set<uintptr_t> words;
    for (size_t lane = first; lane < std::min(first + together, kLanes); ++lane) {
      for (size_t offset = 0; offset < request[lane].bytes; offset += kBankBytes)
        words.insert((request[lane].address + offset) / kBankBytes);
    }
    std::array<int, kBanks> wanted{};
    for (const uintptr_t word : words) ++wanted[word % kBanks];
    cost.taken += *std::max_element(wanted.begin(), wanted.end());
    cost.least += words.empty() ? 0 : 1;
  }
  return cost;
}

class Counter final : public AccessWatcher {
 public:
  void begin_kernel(const void* kernel, const Launch& launch) override {
    kernel_ = &kernels_[kernel];
    kernel_->threads = launch.block.x * launch.block.y * launch.block.z;
    kernel_->dynamic_shared = launch.dynamic_shared;
  }
  void end_kernel() override { kernel_ = nullptr; }

  void access(const void* site, const void* address, size_t bytes, bool is_store) override {
    if (kernel_ == nullptr || bytes == 0) return;
    // Our own calls may reach inline functions of which the linker kept a counted copy.
    Kernel* const kernel = std::exchange(kernel_, nullptr);
    const bool is_shared = is_shared_memory(address, bytes);
    if (is_shared || is_device_memory(address, bytes)) {
      Pending& pending = pending_[{site, is_shared ? "shared" : is_store ? "store" : "load"}];
      const size_t lane = thread_in_block() % kLanes, number = pending.made[lane]++;
      if (number == pending.requests.size()) pending.requests.emplace_back();
      pending.requests[number][lane] = {reinterpret_cast<uintptr_t>(address), bytes};
    }
    kernel_ = kernel;
  }

  void lanes_met() override {
    Kernel* const kernel = std::exchange(kernel_, nullptr);
    for (const auto& [site, pending] : pending_) {
      Cost& total = kernel->sites[site];
      for (const Request& request : pending.requests) {
        const Cost cost = site.second == "shared" ? passes(request) : sectors(request);
        total = {total.taken + cost.taken, total.least + cost.least};
      }
    }
    pending_.clear();
    kernel_ = kernel;
  }

  void print() const {
    for (const auto& [address, kernel] : kernels_) {
      for (const auto& [site, cost] : kernel.sites) {
        std::fprintf(stderr, "counted %p %u %zu %p %s\n", address, kernel.threads, kernel.dynamic_shared,
                     site.first, concat(site.second, " ", cost.taken, " ", cost.least).c_str());
      }
    }
  }

 private:
  using Site = std::pair<const void*, std::string_view>;
  struct Pending {
    std::array<size_t, kLanes> made{};
    std::vector<Request> requests;
  };
  struct Kernel {
    unsigned threads = 0;
    size_t dynamic_shared = 0;
    std::map<Site, Cost> sites;
  };

  std::map<const void*, Kernel> kernels_;
  Kernel* kernel_ = nullptr;
  std::map<Site, Pending> pending_;
};

bool install() {
  static Counter& counter = *new Counter;  // outlives the devices
  watcher = &counter;
  return std::atexit([] { counter.print(); }) == 0;
}

const bool installed = install();

}  // namespace

void count_access(const void* site, const void* address, size_t bytes, bool is_store) {
  constexpr size_t kWidestAccess = 16;  // a larger struct is copied in pieces
  for (size_t done = 0; watcher != nullptr && done < bytes; done += kWidestAccess)
    watcher->access(site, static_cast<const char*>(address) + done, std::min(kWidestAccess, bytes - done),
                    is_store);
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define DLM_CALLBACKS(name, bytes, ...)                                               \
  void __asan_load##name##_noabort(const void* address __VA_OPT__(, ) __VA_ARGS__) {  \
    count_access(__builtin_return_address(0), address, bytes, false);                 \
  }                                                                                   \
  void __asan_store##name##_noabort(const void* address __VA_OPT__(, ) __VA_ARGS__) { \
    count_access(__builtin_return_address(0), address, bytes, true);                  \
  }

extern "C" {
DLM_CALLBACKS(1, 1)
DLM_CALLBACKS(2, 2)
DLM_CALLBACKS(4, 4)
DLM_CALLBACKS(8, 8)
DLM_CALLBACKS(16, 16)
DLM_CALLBACKS(N, size, size_t size)
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace dlm::emulator
