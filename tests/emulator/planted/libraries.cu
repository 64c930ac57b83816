// Mistakes in calls to cuBLAS and NCCL.

#include <cublas_v2.h>
#include <nccl.h>

#include "tests/emulator/planted/program.h"

namespace dlm::planted {
namespace {

// The column-major product y [16, 4] = x [16, 4] · identity, for a program to spoil one part of.
struct Product {
  Program& p;
  Tensor identity = upload(p.gpu, std::vector<float>{1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1});
  Tensor workspace{p.gpu, 4096 + 64, 1};
  cublasHandle_t handle = open();
  float one = 1, zero = 0;
  const void *alpha = &one, *a = p.x.view().data;
  void* c = p.y.view().data;
  int lda = 16;
  cudaDataType operands = CUDA_R_32F, result = CUDA_R_32F;

  cublasHandle_t open() const {
    cublasHandle_t made = nullptr;
    cublasCreate(&made);
    cublasSetStream(made, p.gpu.stream());
    cublasSetWorkspace(made, workspace.view().data, 16 << 10);
    return made;
  }

  void run() const {
    const cublasStatus_t status = cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 16, 4, 4, alpha, a, operands,
                                               lda, identity.view().data, operands, 4, &zero, c, result, 16,
                                               CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    expect(status == CUBLAS_STATUS_SUCCESS, "cuBLAS refused");
  }
};

template <auto kSpoil>
void multiply(Program& p) {
  Product product{p};
  if (p.faulty) kSpoil(product);
  product.run();
}

// The sum of one rank, in place in y.
struct Sum {
  Program& p;
  ncclUniqueId id{};
  ncclComm_t communicator = nullptr;
  float* to = p.y.view().row<float>(0);

  void join() { expect(ncclCommInitRank(&communicator, 1, id, 0) == ncclSuccess, "NCCL refused"); }
  void run() const {
    const ncclResult_t status =
        ncclAllReduce(p.y.view().data, to, kCount / 2, ncclFloat32, ncclSum, communicator, p.gpu.stream());
    expect(status == ncclSuccess, "NCCL refused");
  }
};

template <auto kSpoil>
void add_up(Program& p) {
  Sum sum{p};
  ncclGetUniqueId(&sum.id);
  sum.join();
  p.copy_rows(p.x, p.y);
  if (p.faulty) kSpoil(sum);
  sum.run();
  p.gpu.synchronize();
  ncclCommDestroy(sum.communicator);
}

const bool registered = add_programs({
    {"short-leading-dimension", multiply<[](Product& m) { m.lda = 4; }>},
    {"long-leading-dimension", multiply<[](Product& m) { m.lda = 17; }>},
    {"product-overlaps", multiply<[](Product& m) {
       m.a = m.workspace.view().data, m.c = m.workspace.view().row<float>(kCount - 1);
     }>},
    {"product-types", multiply<[](Product& m) { m.result = CUDA_R_16BF; }>},
    {"product-in-bf16-parts", multiply<[](Product& m) { m.operands = m.result = CUDA_R_16BF; }>},
    {"alpha-on-device", multiply<[](Product& m) { m.alpha = m.a; }>},
    {"forgotten-workspace", multiply<[](Product& m) { cublasSetStream(m.handle, m.p.gpu.stream()); }>},
    {"small-workspace",
     multiply<[](Product& m) { cublasSetWorkspace(m.handle, m.workspace.view().data, 256); }>},
    {"dropped-workspace", multiply<[](Product& m) { m.workspace = {}; }>},
    {"destroyed-handle", multiply<[](Product& m) { cublasDestroy(m.handle); }>},
    {"handle-of-other-gpu", multiply<[](Product&) { cudaSetDevice(1); }>},

    {"sum-overlaps", add_up<[](Sum& sum) { ++sum.to; }>},
    {"sum-on-other-gpu", add_up<[](Sum&) { cudaSetDevice(1); }>},
    {"stale-id", add_up<[](Sum& sum) { sum.join(); }>},
    {"destroyed-communicator", add_up<[](Sum& sum) { ncclCommDestroy(sum.communicator); }>},
    {"destroyed-during-sum", add_up<[](Sum& sum) { sum.run(), ncclCommDestroy(sum.communicator); }>},
});

}  // namespace
}  // namespace dlm::planted
