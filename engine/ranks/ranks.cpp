#include "engine/ranks/ranks.h"

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

namespace dlm {
namespace {

std::map<std::string, ReducerFactory>& reducers() {
  static std::map<std::string, ReducerFactory> by_kind;
  return by_kind;
}

}  // namespace

Ranks& Ranks::alone() {
  static Ranks only(0, 1);
  return only;
}

std::vector<std::vector<std::string>> Ranks::gather_texts(const std::vector<std::string>& mine) {
  std::string joined;
  std::vector<size_t> lengths;
  for (const std::string& text : mine) {
    joined += text;
    lengths.push_back(text.size());
  }
  const std::vector<std::string> all_joined = gather_lists(joined);
  const std::vector<std::vector<size_t>> all_lengths = gather_lists(lengths);
  std::vector<std::vector<std::string>> all(count_);
  for (int sender = 0; sender < count_; ++sender) {
    size_t done = 0;
    for (const size_t length : all_lengths[sender]) {
      all[sender].push_back(all_joined[sender].substr(done, length));
      done += length;
    }
  }
  return all;
}

int Ranks::most(int mine) {
  const std::vector<int> all = gather(mine);
  return *std::max_element(all.begin(), all.end());
}

// Each beat is progress, so a slow disk is not taken for a rank that hangs.
void Ranks::on_leader(const std::function<void()>& work) {
  if (count_ == 1) return work();
  if (leads()) {
    const std::jthread heart([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) most(1);
    });
    work();
  }
  while (most(0) > 0) {
  }
}

void Ranks::all_gather(const void* mine, void* all, size_t bytes) { std::memcpy(all, mine, bytes); }

void Ranks::exchange(const void* mine, void* all, size_t bytes) {
  const Wait wait(*this, "the other ranks");
  if (bytes > 0) all_gather(mine, all, bytes);
}

void Ranks::join(int timeout) {
  if (count_ == 1) return;
  std::thread([this, timeout] { watch(timeout); }).detach();
  const Wait wait(*this, "the other ranks to start");
  connect();
  std::array<char, 256> machine{};
  gethostname(machine.data(), machine.size() - 1);
  const auto machines = gather(machine);
  local_.clear();
  for (int rank = 0; rank < count_; ++rank) {
    if (machines[rank] == machine) local_.push_back(rank);
  }
}

void Ranks::leave() {
  if (std::exchange(has_left_, true)) return;
  const Wait wait(*this, "the other ranks to finish");
  disconnect();
}

// No destructor runs: one might wait for a device that waits for a dead rank.
void Ranks::abandon(int status, const std::string& reason) {
  std::fputs(concat("dlm: ", leads() ? "" : concat("rank ", rank_, ": "), reason, "\n").c_str(), stderr);
  end_others();
  std::_Exit(status);
}

// A thread of its own, since MPI and the GPU's driver have waits that nothing can interrupt. It counts ticks
// and not the clock, so a job that is suspended as a whole goes on afterwards.
void Ranks::watch(int timeout) {
  constexpr int64_t kTicksInSecond = 20;
  for (;;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksInSecond));
    patrol();
    const char* awaited = awaited_;
    if (awaited != nullptr && ++idle_ticks_ > timeout * kTicksInSecond) {
      abandon(1, concat("waited ", timeout, " s for ", awaited,
                        "; one has died or hangs, or needs a longer --rank-timeout"));
    }
  }
}

Ranks::Wait::Wait(Ranks& ranks, const char* what) : ranks_(ranks), outer_(ranks.awaited_.exchange(what)) {
  ranks_.idle_ticks_ = 0;
}

Ranks::Wait::~Wait() {
  ranks_.idle_ticks_ = 0;
  ranks_.awaited_ = outer_;
}

bool add_reducer(const std::string& kind, ReducerFactory open) {
  return reducers().emplace(kind, open).second;
}

std::unique_ptr<Reducer> open_reducer(Device& device, Ranks& ranks) {
  const std::string kind(device.kernels(), std::strcspn(device.kernels(), ":"));
  if (!reducers().contains(kind)) {
    throw InputError(concat("this build cannot train on several ranks with --device ", kind,
                            ": GPUs need NCCL, and CPUs need MPI"));
  }
  return reducers().at(kind)(device, ranks);
}

void back_off(int64_t looks) {
  if (looks < 100) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(std::min<int64_t>(looks / 4, 2000)));
  }
}

}  // namespace dlm
