#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>

#include "engine/ranks/ranks.h"

namespace dlm {

// An all-gather between processes that share memory, which must start as zeros.
class Mailboxes {
 public:
  static size_t bytes_for(int count) { return count * sizeof(Box); }
  Mailboxes(void* shared, int rank, int count)
      : boxes_(static_cast<Box*>(shared)), rank_(rank), count_(count) {}

  void all_gather(const void* mine, void* all, size_t bytes) {
    for (size_t done = 0; done < bytes; done += kLetterBytes) {
      const size_t size = std::min(kLetterBytes, bytes - done);
      const int64_t round = boxes_[rank_].posted;
      std::memcpy(boxes_[rank_].letters[round % 2], static_cast<const char*>(mine) + done, size);
      boxes_[rank_].posted = round + 1;
      for (int sender = 0; sender < count_; ++sender) {
        for (int64_t looks = 0; boxes_[sender].posted <= round; ++looks) back_off(looks);
        std::memcpy(static_cast<char*>(all) + sender * bytes + done, boxes_[sender].letters[round % 2], size);
      }
    }
  }

 private:
  static constexpr size_t kLetterBytes = 256 << 10;
  // Two letters are enough: whoever posts a round has read all of the round before.
  struct Box {
    std::atomic<int64_t> posted;
    char letters[2][kLetterBytes];
  };
  static_assert(std::atomic<int64_t>::is_always_lock_free);

  Box* boxes_;
  int rank_, count_;
};

}  // namespace dlm
