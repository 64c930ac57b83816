#pragma once

// Streams that run nothing until the host waits for it: the slowest device that the manual allows.

#include <cuda_runtime.h>

#include <deque>
#include <memory>
#include <set>

#include "tests/emulator/emulator.h"
#include "tests/emulator/statistics.h"

namespace dlm::emulator {

using Work = std::function<void()>;

// One call's work. A graph keeps it, and prepares it again at each launch.
struct Node {
  Kind kind;
  std::function<Work()> prepare;  // does the host's part as the work is queued, and returns the device's
  std::string shape;              // what an update of a graph may not change
  std::string range;
};

struct Capture;

// A place in a capture, by the nodes that it follows.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::set<size_t> follows;
};

}  // namespace dlm::emulator

// Like every handle here it is never freed, so that a late use is caught.
struct CUstream_st {
  struct Queued {
    dlm::emulator::Kind kind;
    std::string range;
    dlm::emulator::Work run;
  };
  int device = dlm::emulator::current_device;
  bool destroyed = false;
  std::deque<Queued> queue;
  int64_t finished = 0;
  dlm::emulator::CapturePoint captured;

  int64_t queued() const { return finished + static_cast<int64_t>(queue.size()); }
};

namespace dlm::emulator {

using Stream = CUstream_st;

inline thread_local cudaError_t last_error = cudaSuccess;

template <class... Parts>
cudaError_t refuse(cudaError_t error, const Parts&... why) {
  report(concat(why...));
  return last_error = error;
}

// Refuses a stream that cannot take this thread's work.
cudaError_t require_stream(const Stream* stream);

// Queues the work, or adds it to the stream's capture.
cudaError_t enqueue(Stream* stream, Node node);
cudaError_t enqueue(Stream* stream, Kind kind, const Work& work, const std::string& shape = "");
// Queues it with no check, and without counting it.
void push(Stream& stream, const Node& node);

// Runs a stream until `position` pieces of its work have finished.
void run_until(Stream& stream, int64_t position);
// The same, because the host waits.
void wait_until(Stream& stream, int64_t position);
// Whether they have finished. If not, one more does, so that a host that polls gets there.
cudaError_t poll(Stream& stream, int64_t position);
void synchronise_device();

}  // namespace dlm::emulator
