// Mistakes in capturing and launching graphs.

#include <thread>

#include "engine/cuda/blas.h"
#include "tests/emulator/planted/program.h"

namespace dlm::planted {
namespace {

template <class Body>
cudaGraph_t capture(Program& p, const Body& body,
                    cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(p.gpu.stream(), mode));
  body();
  check(cudaStreamEndCapture(p.gpu.stream(), &graph));
  return graph;
}

cudaGraphExec_t instantiate(cudaGraph_t graph) {
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphDestroy(graph));
  return executable;
}

void launch(Program& p, cudaGraphExec_t executable) { check(cudaGraphLaunch(executable, p.gpu.stream())); }

// Makes the call inside a capture or, once fixed, before it. Its status is ignored: the capture must fail.
template <auto kCall>
void misplaced(Program& p) {
  if (!p.faulty) kCall(p);
  launch(p, instantiate(capture(p, [&] {
           p.copy_rows(p.x, p.y);
           if (!p.faulty) return;
           kCall(p);
           cudaStreamCaptureStatus status{};
           check(cudaStreamIsCapturing(p.gpu.stream(), &status));
           if (status != cudaStreamCaptureStatusInvalidated) std::_Exit(0);
         })));
}

cudaEvent_t recorded(cudaStream_t stream) {
  cudaEvent_t event = new_event();
  check(cudaEventRecord(event, stream));
  return event;
}

void allocate_a_byte() {
  void* memory = nullptr;
  cudaMalloc(&memory, 1);
}

// Launches `first` after updating it to `second`.
template <class First, class Second>
void update(Program& p, const First& first, const Second& second) {
  cudaGraphExec_t executable = instantiate(capture(p, first));
  cudaGraphExecUpdateResultInfo info{};
  const cudaError_t status = cudaGraphExecUpdate(executable, capture(p, second), &info);
  expect(status == cudaSuccess, "the update failed with result ", static_cast<int>(info.result));
  launch(p, executable);
}

const bool registered = add_programs({
    {"capture-synchronises", misplaced<[](Program& p) { cudaStreamSynchronize(p.gpu.stream()); }>},
    {"capture-queries", misplaced<[](Program& p) { cudaStreamQuery(p.gpu.stream()); }>},
    {"capture-waits-for-event",
     misplaced<[](Program& p) { cudaEventSynchronize(recorded(p.gpu.stream())); }>},
    {"capture-queries-event", misplaced<[](Program& p) { cudaEventQuery(recorded(p.gpu.stream())); }>},
    {"capture-waits-outside",
     misplaced<[](Program& p) { cudaStreamWaitEvent(p.gpu.stream(), recorded(new_stream())); }>},
    {"capture-allocates", misplaced<[](Program&) { allocate_a_byte(); }>},
    {"capture-frees", misplaced<[](Program&) { cudaFree(nullptr); }>},
    {"capture-pins", misplaced<[](Program&) {
       void* memory = nullptr;
       cudaMallocHost(&memory, 1);
     }>},
    {"capture-copies-pageable", misplaced<[](Program& p) {
       static const Tile host{};
       cudaMemcpyAsync(p.y.view().data, &host, sizeof host, cudaMemcpyHostToDevice, p.gpu.stream());
     }>},
    {"capture-uses-default-stream", misplaced<[](Program& p) {
       cudaMemsetAsync(p.y.view().data, 0, sizeof(Tile), p.faulty ? nullptr : p.gpu.stream());
     }>},
    {"capture-of-default-stream",
     [](Program& p) {
       cudaStream_t stream = p.faulty ? nullptr : p.gpu.stream();
       cudaGraph_t graph = nullptr;
       check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
       check(cudaStreamEndCapture(stream, &graph));
       p.copy_rows(p.x, p.y);
     }},
    {"capture-in-capture",
     [](Program& p) {
       capture(p, [&] {
         if (p.faulty) capture(p, [] {});
       });
       p.copy_rows(p.x, p.y);
     }},
    {"global-capture-beside-thread",
     [](Program& p) {
       capture(
           p, [] { std::thread(allocate_a_byte).join(); },
           p.faulty ? cudaStreamCaptureModeGlobal : cudaStreamCaptureModeThreadLocal);
       p.copy_rows(p.x, p.y);
     }},
    {"capture-ends-on-other-thread",
     [](Program& p) {
       capture(p, [&] {
         cudaGraph_t graph = nullptr;
         if (p.faulty) std::thread(cudaStreamEndCapture, p.gpu.stream(), &graph).join();
       });
       p.copy_rows(p.x, p.y);
     }},
    {"capture-leaves-fork",
     [](Program& p) {
       const cudaLaunchConfig_t side{{1}, {kCount}, 0, new_stream()};
       launch(p, instantiate(capture(p, [&] {
                check(cudaStreamWaitEvent(side.stream, recorded(p.gpu.stream())));
                check(cudaLaunchKernelEx(&side, copy_with_offsets, p.x, p.y, 0, 0));
                if (!p.faulty) check(cudaStreamWaitEvent(p.gpu.stream(), recorded(side.stream)));
              })));
     }},

    {"graph-never-launched",
     [](Program& p) {
       const Tensor one = upload(p.gpu, std::vector<float>{1});
       cudaGraphExec_t product = instantiate(capture(p, [&] {
         p.gpu.blas().multiply({p.x, false, one, false, p.y});
       }));
       if (!p.faulty) launch(p, product);
     }},
    {"graph-keeps-arguments",
     [](Program& p) {
       const Tensor nothing = zeros(p.gpu, kCount, 1);
       View source = p.faulty ? nothing : p.x;
       cudaGraphExec_t copy = instantiate(capture(p, [&] { p.copy_rows(source, p.y); }));
       source = p.x;
       launch(p, copy);
     }},
    {"graph-reads-pinned-at-launch",
     [](Program& p) {
       *p.pinned = p.faulty ? 1 : 2;
       cudaGraphExec_t copy =
           instantiate(capture(p, [&] { p.copy(p.y.view().data, p.pinned.get(), cudaMemcpyHostToDevice); }));
       launch(p, copy);
       p.gpu.synchronize();
       *p.pinned = p.faulty ? 2 : 1;
       launch(p, copy);
     }},
    {"graph-of-freed-pinned",
     [](Program& p) {
       cudaGraphExec_t copy =
           instantiate(capture(p, [&] { p.copy(p.y.view().data, p.pinned.get(), cudaMemcpyHostToDevice); }));
       if (p.faulty) p.pinned = Program::pinned_ones();
       launch(p, copy);
     }},
    {"graph-of-freed-memory",
     [](Program& p) {
       std::shared_ptr<void> memory = p.gpu.allocate(sizeof(Tile));
       cudaGraphExec_t copy =
           instantiate(capture(p, [&] { p.copy(memory.get(), p.x.view().data, cudaMemcpyDeviceToDevice); }));
       if (p.faulty) memory = p.gpu.allocate(sizeof(Tile));
       launch(p, copy);
       p.copy_rows(p.x, p.y);
     }},
    {"graph-of-dropped-tensor",
     [](Program& p) {
       cudaGraphExec_t copy = instantiate(capture(p, [&] { p.copy_rows(p.x, p.y); }));
       if (p.faulty) p.x = {};
       launch(p, copy);
     }},
    {"graph-overwrites-tensor",
     [](Program& p) {
       cudaGraphExec_t through_scratch =
           instantiate(capture(p, [&] { p.copy_rows(p.x, Tensor(p.gpu, kCount, 1)); }));
       launch(p, through_scratch);
       if (!p.faulty) launch(p, through_scratch);
       const Tensor in_its_place = upload(p.gpu, std::vector<float>(kCount, 1));
       if (p.faulty) launch(p, through_scratch);
       p.copy_rows(in_its_place, p.y);
     }},
    {"destroyed-graph",
     [](Program& p) {
       cudaGraphExec_t copy = instantiate(capture(p, [&] { p.copy_rows(p.x, p.y); }));
       if (!p.faulty) launch(p, copy);
       check(cudaGraphExecDestroy(copy));
       if (p.faulty) launch(p, copy);
     }},
    {"update-adds-node",
     [](Program& p) {
       update(
           p, [&] { p.copy_rows(p.y, p.x); },
           [&] {
             for (int i = 0; i <= p.faulty; ++i) p.copy_rows(p.x, p.y);
           });
     }},
    {"update-changes-kind",
     [](Program& p) {
       update(
           p, [&] { p.faulty ? fill_zero(p.y) : p.copy_rows(p.y, p.x); }, [&] { p.copy_rows(p.x, p.y); });
     }},
    {"update-resizes-memset",
     [](Program& p) {
       update(
           p, [&] { fill_zero(p.x); }, [&] { fill_zero(p.y.row_range(0, kCount - p.faulty)); });
       p.copy_rows(p.x, p.y);
     }},
});

}  // namespace
}  // namespace dlm::planted
