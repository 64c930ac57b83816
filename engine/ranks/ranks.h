#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "engine/device.h"

namespace dlm {

// The processes of one job, and what their hosts tell each other. Every rank makes the same calls in the same
// order, and none of them waits for a device. This class is a job of one; MPI and `fork_ranks` extend it.
class Ranks {
 public:
  static Ranks& alone();
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  int rank() const { return rank_; }
  int count() const { return count_; }
  bool leads() const { return rank_ == 0; }
  // Among the ranks on this machine.
  int local_rank() const { return static_cast<int>(std::ranges::find(local_, rank_) - local_.begin()); }
  int local_count() const { return static_cast<int>(local_.size()); }

  // This rank's part of `total` things. The parts follow each other in the order of the ranks.
  struct Share {
    int64_t first, count;
  };
  Share share_of(int64_t total) const {
    return {total * rank_ / count_, total * (rank_ + 1) / count_ - total * rank_ / count_};
  }

  // Every rank's value, in the order of the ranks.
  template <class T>
  std::vector<T> gather(const T& mine) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(count_);
    exchange(&mine, all.data(), sizeof(T));
    return all;
  }
  // Those of the ranks on this machine. Every rank calls it.
  template <class T>
  std::vector<T> gather_local(const T& mine) {
    const std::vector<T> all = gather(mine);
    std::vector<T> local(local_.size());
    std::ranges::transform(local_, local.begin(), [&all](int rank) { return all[rank]; });
    return local;
  }
  // Like `gather`, for vectors or strings, whose lengths may differ.
  template <class List>
  std::vector<List> gather_lists(List mine) {
    const std::vector<size_t> sizes = gather(mine.size());
    mine.resize(*std::max_element(sizes.begin(), sizes.end()));
    std::vector<typename List::value_type> padded(mine.size() * count_);
    exchange(mine.data(), padded.data(), mine.size() * sizeof(typename List::value_type));
    std::vector<List> all;
    for (const size_t size : sizes) {
      const auto first = padded.begin() + all.size() * mine.size();
      all.emplace_back(first, first + size);
    }
    return all;
  }
  std::vector<std::vector<std::string>> gather_texts(const std::vector<std::string>& mine);
  // The greatest of the ranks' values.
  int most(int mine);
  // Rank 0 does `work`, which must not talk to the others, and they wait for as long as it lives.
  void on_leader(const std::function<void()>& work);

  // Meets the others. From now on, a `Wait` that makes no progress for `timeout` seconds ends the job.
  void join(int timeout);
  // The last call that the ranks make together. A second one does nothing.
  void leave();
  // Ends this process at once, and with it the job.
  [[noreturn]] void abandon(int status, const std::string& reason);

  // Lives while this process may be held up by another. Waits nest, and each start or end is progress.
  class Wait {
   public:
    Wait(Ranks& ranks, const char* what);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

   private:
    Ranks& ranks_;
    const char* outer_;
  };

 protected:
  Ranks(int rank, int count) : rank_(rank), count_(count) {}

  virtual void connect() {}
  virtual void disconnect() {}
  virtual void all_gather(const void* mine, void* all, size_t bytes);
  // For ranks with no launcher to notice that one has died. The watchdog's thread calls `patrol` all the
  // time.
  virtual void patrol() {}
  virtual void end_others() {}

 private:
  void exchange(const void* mine, void* all, size_t bytes);
  [[noreturn]] void watch(int timeout);

  int rank_, count_;
  std::vector<int> local_{rank_};  // the ranks on this machine
  bool has_left_ = false;
  std::atomic<const char*> awaited_ = nullptr;
  std::atomic<int64_t> idle_ticks_ = 0;
};

// Sums a device's buffers over the ranks, in place: fp32, int32 or int64, in an order that nobody promises.
class Reducer {
 public:
  virtual ~Reducer() = default;
  // The sum follows the work queued so far, and may run beside later work, which must leave `values` alone.
  virtual void start(const View& values) = 0;
  // Work queued after this sees every sum that was started.
  virtual void finish() = 0;
};

// `kind` is a Backend's.
using ReducerFactory = std::unique_ptr<Reducer> (*)(Device& device, Ranks& ranks);
bool add_reducer(const std::string& kind, ReducerFactory open);
std::unique_ptr<Reducer> open_reducer(Device& device, Ranks& ranks);

// Call between two looks at something that another process will do. Yields at first, and later sleeps, so
// that ranks which share a core leave it to the one with work.
void back_off(int64_t looks);

}  // namespace dlm
