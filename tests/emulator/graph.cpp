// Graphs: captured work, which each launch queues again.

#include <algorithm>

#include "tests/emulator/capture.h"

using namespace dlm::emulator;

struct CUgraph_st {
  std::vector<Node> nodes;
  size_t streams = 0;
  bool destroyed = false;
};

struct CUgraphExec_st : CUgraph_st {
  Stream* last_stream = nullptr;  // with the place there at which the last launch ends
  int64_t last_position = 0;
};

namespace {

// Both outlive the devices.
auto& graphs = *new std::deque<CUgraph_st>;
auto& executables = *new std::deque<CUgraphExec_st>;

cudaError_t require_graph(const CUgraph_st* graph) {
  if (graph != nullptr && !graph->destroyed) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, "a graph is used outside its life");
}

cudaError_t destroy(CUgraph_st* graph) {
  if (const cudaError_t error = require_graph(graph)) return error;
  *graph = {.destroyed = true};
  return cudaSuccess;
}

std::vector<const Node*> real_nodes(const CUgraph_st& graph) {
  std::vector<const Node*> nodes;
  for (const Node& node : graph.nodes) {
    if (node.kind != Kind::kNote) nodes.push_back(&node);
  }
  return nodes;
}

// A kernel may change in every way, and a copy in its places and size. What only may succeed on a GPU fails.
cudaGraphExecUpdateResult compare(const CUgraph_st& old_graph, const CUgraph_st& new_graph) {
  const std::vector<const Node*> before = real_nodes(old_graph), after = real_nodes(new_graph);
  if (before.size() != after.size() || old_graph.streams != new_graph.streams)
    return cudaGraphExecUpdateErrorTopologyChanged;
  for (size_t i = 0; i < before.size(); ++i) {
    if (before[i]->kind != after[i]->kind) return cudaGraphExecUpdateErrorNodeTypeChanged;
    if (before[i]->shape == after[i]->shape) continue;
    return before[i]->kind == Kind::kMemset ? cudaGraphExecUpdateErrorParametersChanged
                                            : cudaGraphExecUpdateErrorTopologyChanged;
  }
  return cudaGraphExecUpdateSuccess;
}

}  // namespace

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  CUgraph_st made;
  if (stream != nullptr && stream->captured.capture) made.streams = stream->captured.capture->streams.size();
  if (const cudaError_t error = end_capture(stream, made.nodes)) return error;
  *graph = &graphs.emplace_back(std::move(made));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  if (const cudaError_t error = require_graph(graph)) return error;
  if (const cudaError_t error = refuse_while_capturing("cudaGraphInstantiate")) return error;
  if (flags != 0) return refuse(cudaErrorInvalidValue, "the flags of cudaGraphInstantiate are not emulated");
  *executable = &executables.emplace_back(CUgraphExec_st{*graph});
  return cudaSuccess;
}

// Failing is no mistake of the caller's, so nothing is reported. Launches that are queued stay as they were.
cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* info) {
  info->result = cudaGraphExecUpdateError;
  if (const cudaError_t error = require_graph(executable)) return error;
  if (const cudaError_t error = require_graph(graph)) return error;
  info->result = compare(*executable, *graph);
  if (info->result != cudaGraphExecUpdateSuccess) return last_error = cudaErrorGraphExecUpdateFailure;
  executable->nodes = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (const cudaError_t error = require_graph(executable)) return error;
  if (const cudaError_t error = require_stream(stream)) return error;
  if (const cudaError_t error = refuse_if_captured(stream, "cudaGraphLaunch")) return error;
  if (Stream* last = executable->last_stream; last != nullptr && last != stream)
    enqueue(stream, Kind::kNote,
            [last, position = executable->last_position] { run_until(*last, position); });
  ++statistics().graph_launches;
  for (const Node& node : executable->nodes) {
    ++statistics().replayed[node.kind];
    push(*stream, node);
  }
  executable->last_stream = stream;
  executable->last_position = stream->queued();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }
