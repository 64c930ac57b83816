// Mistakes in the host's calls to the runtime.

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "tests/emulator/planted/program.h"

namespace dlm::planted {
namespace {

__global__ void copy_beside_shared(View x, View y) {
  static_shared<Tile>().values[threadIdx.x] = 0;
  y.put(threadIdx.x, 0, x.get(threadIdx.x));
}

struct Ballast {
  char bytes[4096];
};
__global__ void copy_with_ballast(View x, View y, Ballast /*unused*/) {
  y.put(threadIdx.x, 0, x.get(threadIdx.x));
}

// Straight to the runtime, since Cuda::launch has checks of its own.
void run_unchecked(Program& p, const cudaLaunchConfig_t& config) {
  check(cudaLaunchKernelEx(&config, copy_with_offsets, p.x, p.y, 0, 0));
}

void time_a_copy(Program& p, unsigned flags, bool record, bool wait) {
  cudaEvent_t start = new_event(flags), end = new_event(flags);
  if (record) check(cudaEventRecord(start, p.gpu.stream()));
  p.copy_rows(p.x, p.y);
  check(cudaEventRecord(end, p.gpu.stream()));
  while (wait && cudaEventQuery(end) == cudaErrorNotReady) {
  }
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start, end));
  expect(milliseconds > 0, "the copy took no time");
}

const bool registered = add_programs({
    {"host-read",
     [](Program& p) {
       p.gpu.synchronize();
       p.fill_y_with(p.faulty ? p.x.view().get(0) : read<float>(p.x)[0]);
     }},
    {"host-pointer",
     [](Program& p) {
       static std::vector<float> ones(kCount, 1);
       const View x = p.faulty ? View{ones.data(), kCount, 1, 1} : p.x.view();
       p.gpu.launch(copy_with_offsets, Blocks{1}, Threads{kCount}, x, p.y, 0, 0);
     }},
    {"early-read-pinned",
     [](Program& p) {
       p.copy(p.pinned.get(), p.x.view().data, cudaMemcpyDeviceToHost);
       if (!p.faulty) p.gpu.synchronize();
       p.fill_y_with(*p.pinned);
     }},
    {"early-read-pageable",
     [](Program& p) {
       static Tile host{{1}};
       p.copy(&host, p.x.view().data, cudaMemcpyDeviceToHost);
       if (!p.faulty) p.gpu.synchronize();
       p.fill_y_with(host.values[0]);
     }},
    {"early-reuse-pinned",
     [](Program& p) {
       p.copy(p.y.view().data, p.pinned.get(), cudaMemcpyHostToDevice);
       if (!p.faulty) p.gpu.synchronize();
       *p.pinned = 2;
     }},

    {"copy-of-wrong-kind",
     [](Program& p) {
       p.copy(p.y.view().data, p.x.view().data, p.faulty ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToDevice);
     }},
    {"copy-past-pinned",
     [](Program& p) { p.copy(p.y.view().data, p.pinned.get() + p.faulty, cudaMemcpyHostToDevice); }},
    {"copy-overlaps",
     [](Program& p) {
       const Tensor both = upload(p.gpu, std::vector<float>(size_t{2} * kCount, 1));
       p.copy(both.view().data, both.view().row<float>(kCount - p.faulty), cudaMemcpyDeviceToDevice);
       p.copy_rows(both, p.y);
     }},
    {"memset-pitch",
     [](Program& p) {
       check(cudaMemset2DAsync(p.y.view().data, p.faulty ? 4 : 8, 0, 8, 2, p.gpu.stream()));
       p.copy_rows(p.x, p.y);
     }},
    {"double-free",
     [](Program& p) {
       void* memory = nullptr;
       check(cudaMalloc(&memory, 1));
       check(cudaFree(memory));
       if (p.faulty) check(cudaFree(memory));
       p.copy_rows(p.x, p.y);
     }},
    // On a device that tells the emulator nothing of its tensors, which is how compute-sanitizer sees one.
    {"dropped-inside-arena",
     [](Program& p) {
       Cuda plain("", {});
       Tensor ones = upload(plain, std::vector<float>(kCount, 1));
       const View view = ones;
       if (p.faulty) ones = {};
       plain.launch(copy_with_offsets, Blocks{1}, Threads{kCount}, view, view, 0, 0);
       p.copy_rows(p.x, p.y);
     }},

    {"too-many-threads",
     [](Program& p) {
       run_unchecked(p, {{1}, {kCount, p.faulty ? 17U : 16U}, 0, p.gpu.stream()});
     }},
    {"too-many-blocks",
     [](Program& p) {
       run_unchecked(p, {{1, p.faulty ? 65536U : 2U}, {kCount}, 0, p.gpu.stream()});
     }},
    {"too-much-shared",
     [](Program& p) {
       run_unchecked(p, {{1}, {kCount}, (48U << 10) + p.faulty, p.gpu.stream()});
     }},
    {"too-much-granted",
     [](Program& p) {
       const int bytes = static_cast<int>(p.gpu.shared_limit() - sizeof(Tile)) + p.faulty;
       check(cudaFuncSetAttribute(reinterpret_cast<const void*>(copy_beside_shared),
                                  cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
       p.run(copy_beside_shared);
     }},
    {"too-many-arguments",
     [](Program& p) { p.faulty ? p.run(copy_with_ballast, Ballast{}) : p.copy_rows(p.x, p.y); }},

    {"default-stream",
     [](Program& p) {
       run_unchecked(p, {{1}, {kCount}, 0, p.faulty ? nullptr : p.gpu.stream()});
     }},
    {"destroyed-stream",
     [](Program& p) {
       cudaStream_t stream = new_stream();
       if (p.faulty) check(cudaStreamDestroy(stream));
       check(cudaStreamSynchronize(stream));
       p.copy_rows(p.x, p.y);
     }},
    {"unordered-streams",
     [](Program& p) {
       p.gpu.synchronize();
       cudaStream_t side = new_stream();
       cudaEvent_t done = new_event();
       run_unchecked(p, {{1}, {kCount}, 0, side});
       check(cudaEventRecord(done, side));
       if (!p.faulty) check(cudaStreamWaitEvent(p.gpu.stream(), done));
     }},
    {"thread-on-first-gpu",
     [](Program& p) {
       check(cudaSetDevice(1));
       cudaStream_t stream = new_stream();
       cudaError_t status = cudaSuccess;
       std::thread([&] {
         if (!p.faulty) cudaSetDevice(1);
         status = cudaEventRecord(new_event(), stream);
       }).join();
       check(cudaSetDevice(0));
       check(status);
       p.copy_rows(p.x, p.y);
     }},
    {"memory-of-other-gpu",
     [](Program& p) {
       check(cudaSetDevice(p.faulty));
       const std::shared_ptr<void> memory = p.gpu.allocate(sizeof(Tile));
       check(cudaSetDevice(0));
       p.copy_rows(p.x, View{memory.get(), kCount, 1, 1});
       p.copy_rows(p.x, p.y);
     }},
    {"fork-after-start",
     [](Program& p) {
       int status = 0;
       if (fork() == 0) std::_Exit(p.faulty ? cudaSetDevice(0) : 0);
       wait(&status);
       p.fill_y_with(status == 0);
     }},

    {"time-of-untimed",
     [](Program& p) { time_a_copy(p, p.faulty ? cudaEventDisableTiming : 0, true, true); }},
    {"time-of-unrecorded", [](Program& p) { time_a_copy(p, 0, !p.faulty, true); }},
    {"time-of-unfinished", [](Program& p) { time_a_copy(p, 0, true, !p.faulty); }},
    {"destroyed-event",
     [](Program& p) {
       cudaEvent_t event = new_event();
       if (p.faulty) check(cudaEventDestroy(event));
       check(cudaEventSynchronize(event));
       p.copy_rows(p.x, p.y);
     }},
});

}  // namespace
}  // namespace dlm::planted
