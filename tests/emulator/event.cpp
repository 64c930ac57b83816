// Events: places in a stream or in a capture. Their times are the emulator's own, which say nothing of a GPU.

#include <chrono>

#include "tests/emulator/capture.h"

using namespace dlm::emulator;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  bool timed = false;
  int device = current_device;
  bool destroyed = false;
  // The last record, if any.
  Stream* stream = nullptr;
  int64_t position = 0;
  std::shared_ptr<Clock::time_point> time;
  CapturePoint captured;
};

namespace {

cudaError_t require_event(const CUevent_st* event) {
  if (event != nullptr && !event->destroyed) return cudaSuccess;
  return refuse(cudaErrorInvalidResourceHandle, "an event is used outside its life");
}

// A record in a capture only orders the graph's nodes, and never fires.
cudaError_t require_real_record(const CUevent_st* event, const char* call) {
  if (const cudaError_t error = require_event(event)) return error;
  Capture* capture = event->captured.capture.get();
  if (capture == nullptr) return cudaSuccess;
  if (capture->status != cudaStreamCaptureStatusNone)
    return invalidate(*capture, cudaErrorCapturedEvent, call, " on a captured event");
  return refuse(cudaErrorInvalidValue, call, " on an event of a capture that has ended");
}

}  // namespace

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if ((flags & ~cudaEventDisableTiming) != 0)
    return refuse(cudaErrorInvalidValue, "an event with unknown flags");
  static auto& events = *new std::deque<CUevent_st>;  // outlives the devices
  *event = &events.emplace_back(CUevent_st{.timed = flags != cudaEventDisableTiming});
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (const cudaError_t error = require_event(event)) return error;
  if (const cudaError_t error = require_stream(stream)) return error;
  if (event->device != stream->device)
    return refuse(cudaErrorInvalidResourceHandle, "an event is recorded on another GPU than it was made on");
  event->captured = stream->captured;
  if (stream->captured.capture) return cudaSuccess;
  event->time = std::make_shared<Clock::time_point>();
  enqueue(stream, Kind::kNote, [time = event->time] { *time = Clock::now(); });
  event->stream = stream;
  event->position = stream->queued();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (const cudaError_t error = require_event(event)) return error;
  if (const cudaError_t error = require_stream(stream)) return error;
  if (flags != 0) return refuse(cudaErrorInvalidValue, "the flags of cudaStreamWaitEvent are not emulated");
  const auto& capture = event->captured.capture;
  if (capture && capture->status != cudaStreamCaptureStatusNone)
    return capture_wait(*stream, event->captured);
  if (const cudaError_t error = require_real_record(event, "cudaStreamWaitEvent")) return error;
  if (event->stream == nullptr) return cudaSuccess;
  if (stream->captured.capture) return capture_wait(*stream, {});
  return enqueue(stream, Kind::kNote,
                 [other = event->stream, position = event->position] { run_until(*other, position); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (const cudaError_t error = require_real_record(event, "cudaEventSynchronize")) return error;
  if (const cudaError_t error = refuse_while_capturing("cudaEventSynchronize")) return error;
  if (event->stream != nullptr) wait_until(*event->stream, event->position);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (const cudaError_t error = require_real_record(event, "cudaEventQuery")) return error;
  if (const cudaError_t error = refuse_while_capturing("cudaEventQuery")) return error;
  return event->stream != nullptr ? poll(*event->stream, event->position) : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (const CUevent_st* event : {start, end}) {
    if (const cudaError_t error = require_real_record(event, "cudaEventElapsedTime")) return error;
    if (!event->timed) return refuse(cudaErrorInvalidResourceHandle, "the time of an event that keeps none");
    if (event->stream == nullptr)
      return refuse(cudaErrorInvalidResourceHandle, "the time of an event that was never recorded");
  }
  if (start->stream->finished < start->position || end->stream->finished < end->position)
    return refuse(cudaErrorNotReady, "the time of an event that has not fired");
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  if (const cudaError_t error = require_event(event)) return error;
  *event = {.destroyed = true};
  return cudaSuccess;
}
