#include "tests/emulator/capture.h"

#include <algorithm>

namespace dlm::emulator {
namespace {

auto& ongoing = *new std::set<Capture*>;  // outlives the devices

cudaError_t refuse_invalidated() {
  return refuse(cudaErrorStreamCaptureInvalidated, "an earlier error has invalidated the capture");
}

}  // namespace

cudaError_t capture_node(Stream& stream, Node node) {
  Capture& capture = *stream.captured.capture;
  if (node.kind != Kind::kNote) {
    if (capture.status != cudaStreamCaptureStatusActive) return refuse_invalidated();
    stream.captured.follows.insert(capture.nodes.size());
  }
  capture.nodes.push_back(std::move(node));
  return cudaSuccess;
}

cudaError_t capture_wait(Stream& stream, const CapturePoint& event) {
  if (!stream.captured.capture) {
    stream.captured.capture = event.capture;
    event.capture->streams.push_back(&stream);
  }
  Capture& capture = *stream.captured.capture;
  if (!event.capture)
    return invalidate(capture, cudaErrorStreamCaptureIsolation, "a capture waits for work outside it");
  if (event.capture.get() != &capture)
    return invalidate(capture, cudaErrorStreamCaptureMerge, "a capture waits for another capture");
  stream.captured.follows.insert(event.follows.begin(), event.follows.end());
  return cudaSuccess;
}

cudaError_t refuse_if_captured(const Stream* stream, const char* call) {
  if (stream == nullptr || !stream->captured.capture) return cudaSuccess;
  return invalidate(*stream->captured.capture, cudaErrorStreamCaptureUnsupported, call,
                    " on a capturing stream");
}

cudaError_t refuse_while_capturing(const char* call, cudaError_t error) {
  for (Capture* capture : ongoing) {
    if (capture->thread == std::this_thread::get_id() || capture->mode == cudaStreamCaptureModeGlobal)
      return invalidate(*capture, error, call, " during a capture");
  }
  return cudaSuccess;
}

cudaError_t end_capture(Stream* stream, std::vector<Node>& nodes) {
  if (const cudaError_t error = require_stream(stream)) return error;
  const std::shared_ptr<Capture> capture = stream->captured.capture;
  if (!capture) return refuse(cudaErrorIllegalState, "the stream is not capturing");
  if (capture->streams.front() != stream)
    return invalidate(*capture, cudaErrorStreamCaptureUnmatched,
                      "a capture ends on another stream than its own");
  if (capture->thread != std::this_thread::get_id())
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread,
                      "a capture ends on another thread than its own");
  const bool valid = capture->status == cudaStreamCaptureStatusActive;
  const bool joined = std::ranges::all_of(capture->streams, [stream](const Stream* fork) {
    return std::ranges::includes(stream->captured.follows, fork->captured.follows);
  });
  capture->status = cudaStreamCaptureStatusNone;
  ongoing.erase(capture.get());
  for (Stream* member : capture->streams) member->captured = {};
  nodes = std::move(capture->nodes);
  if (valid && joined) return cudaSuccess;
  // No graph will tell of the tensors that came and went meanwhile.
  for (const Node& node : nodes) {
    if (node.kind == Kind::kNote) push(*stream, node);
  }
  if (!valid) return refuse_invalidated();
  return refuse(cudaErrorStreamCaptureUnjoined, "a capture ends without waiting for a stream that it forked");
}

}  // namespace dlm::emulator

using namespace dlm::emulator;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (stream == nullptr)
    return refuse(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
  if (const cudaError_t error = require_stream(stream)) return error;
  if (stream->captured.capture) return refuse(cudaErrorIllegalState, "the stream is already capturing");
  stream->captured.capture = std::make_shared<Capture>(Capture{mode, {stream}});
  ongoing.insert(stream->captured.capture.get());
  ++statistics().captures;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (const cudaError_t error = require_stream(stream)) return error;
  *status = stream->captured.capture ? stream->captured.capture->status : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
