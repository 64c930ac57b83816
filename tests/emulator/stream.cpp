#include "tests/emulator/stream.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <utility>

#include "tests/emulator/capture.h"
#include "tests/emulator/memory.h"

namespace dlm::emulator {
namespace {

// Both outlive the devices.
auto& open_ranges = *new std::vector<std::string>;
auto& streams = *new std::deque<Stream>;

}  // namespace

cudaError_t require_stream(const Stream* stream) {
  if (stream == nullptr) {
    if (const cudaError_t error =
            refuse_while_capturing("the default stream", cudaErrorStreamCaptureImplicit))
      return error;
    fault("work on the default stream, which is not ordered with non-blocking streams");
  }
  if (stream->destroyed) return refuse(cudaErrorInvalidResourceHandle, "a stream is used after its end");
  if (stream->device == current_device) return cudaSuccess;
  return refuse(cudaErrorInvalidResourceHandle, "a stream of GPU ", stream->device,
                " is used by a thread that is on GPU ", current_device);
}

cudaError_t enqueue(Stream* stream, Node node) {
  if (const cudaError_t error = require_stream(stream)) return error;
  if (!open_ranges.empty()) node.range = open_ranges.back();
  if (stream->captured.capture) return capture_node(*stream, std::move(node));
  ++statistics().queued[node.kind];
  push(*stream, node);
  return cudaSuccess;
}

cudaError_t enqueue(Stream* stream, Kind kind, const Work& work, const std::string& shape) {
  return enqueue(stream, {kind, [work] { return work; }, shape});
}

void push(Stream& stream, const Node& node) {
  stream.queue.push_back({node.kind, node.range, node.prepare()});
  if (settings().launch_blocking) run_until(stream, stream.queued());
}

void run_until(Stream& stream, int64_t position) {
  if (stream.finished >= position) return;
  const DeviceRunning running;
  const int device = std::exchange(current_device, stream.device);
  for (; stream.finished < position; ++stream.finished) {
    running_range() = stream.queue.front().range;
    stream.queue.front().run();
    stream.queue.pop_front();
  }
  current_device = device;
  running_range().clear();
}

void wait_until(Stream& stream, int64_t position) {
  if (stream.finished >= position) return;
  statistics().blocking_reads +=
      std::any_of(stream.queue.begin(), stream.queue.begin() + (position - stream.finished),
                  [](const auto& work) { return work.kind == Kind::kRead; });
  run_until(stream, position);
  statistics().stalls += stream.queue.empty();
}

cudaError_t poll(Stream& stream, int64_t position) {
  if (stream.finished >= position) return cudaSuccess;
  run_until(stream, stream.finished + 1);
  return cudaErrorNotReady;
}

void synchronise_device() {
  for (Stream& stream : streams) wait_until(stream, stream.queued());
}

}  // namespace dlm::emulator

using namespace dlm::emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags > cudaStreamNonBlocking) return refuse(cudaErrorInvalidValue, "a stream with unknown flags");
  *stream = &streams.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t error = require_stream(stream)) return error;
  if (const cudaError_t error = refuse_if_captured(stream, "cudaStreamSynchronize")) return error;
  wait_until(*stream, stream->queued());
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (const cudaError_t error = require_stream(stream)) return error;
  if (const cudaError_t error = refuse_if_captured(stream, "cudaStreamQuery")) return error;
  return poll(*stream, stream->queued());
}

// It does not wait: the stream's work still runs later.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (const cudaError_t error = require_stream(stream)) return error;
  if (const cudaError_t error = refuse_if_captured(stream, "cudaStreamDestroy")) return error;
  stream->destroyed = true;
  return cudaSuccess;
}

int nvtxRangePushA(const char* name) {
  open_ranges.emplace_back(name);
  return static_cast<int>(open_ranges.size()) - 1;
}

int nvtxRangePop() {
  if (open_ranges.empty()) fault("nvtxRangePop with no open range");
  open_ranges.pop_back();
  return static_cast<int>(open_ranges.size());
}
