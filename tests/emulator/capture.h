#pragma once

// Stream capture: work is kept for a graph, and whatever would need it to have run is an error that spoils
// the capture.

#include <thread>

#include "tests/emulator/stream.h"

namespace dlm::emulator {

struct Capture {
  cudaStreamCaptureMode mode;
  std::vector<Stream*> streams;  // the one that began it, then those that joined by waiting for an event
  std::thread::id thread = std::this_thread::get_id();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
  std::vector<Node> nodes;
};

template <class... Parts>
cudaError_t invalidate(Capture& capture, cudaError_t error, const Parts&... why) {
  capture.status = cudaStreamCaptureStatusInvalidated;
  return refuse(error, why...);
}

cudaError_t capture_node(Stream& stream, Node node);
// cudaStreamWaitEvent, where the stream or the event is in a capture.
cudaError_t capture_wait(Stream& stream, const CapturePoint& event);

// For a call that no capturing stream may get.
cudaError_t refuse_if_captured(const Stream* stream, const char* call);
// For a call that this thread may not make during its own capture, or during another's global one.
cudaError_t refuse_while_capturing(const char* call, cudaError_t error = cudaErrorStreamCaptureUnsupported);

// Ends the stream's capture, and gives its work in an order that it can run in.
cudaError_t end_capture(Stream* stream, std::vector<Node>& nodes);

}  // namespace dlm::emulator
