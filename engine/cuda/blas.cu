#include "engine/cuda/blas.h"

#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <bit>
#include <climits>

#include "engine/tools/tuning.h"

namespace dlm {
namespace {

// What NVIDIA recommends for Hopper, and more than older GPUs use.
constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

void check_cublas(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(concat("cuBLAS: ", what, " failed: ", cublasGetStatusString(status)));
}

cudaDataType type_of(const View& view) { return view.dtype == DType::kBf16 ? CUDA_R_16BF : CUDA_R_32F; }
cublasOperation_t operation(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

int narrow(int64_t size) {
  expect(size <= INT_MAX, "cuBLAS: a matrix side of ", size, " is too long");
  return static_cast<int>(size);
}

// What a site's algorithms are chosen for. It depends on the site alone, and not on the shape that came
// first.
Product typical_of(Product product) {
  for (View* view : {&product.a, product.a_transposed ? &product.b : &product.c, &product.before_gelu})
    view->rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(view->rows));
  for (View* view : {&product.a, &product.b, &product.c}) view->stride = view->cols;
  return product;
}

cublasLtEpilogue_t epilogue_of(const Product& product) {
  const cublasLtEpilogue_t all[] = {
      CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS,
      product.before_gelu ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS,
      CUBLASLT_EPILOGUE_DGELU, CUBLASLT_EPILOGUE_BGRADB};
  return all[product.epilogue];
}

// A product in cuBLASLt's terms. It is column-major, so it sees each of our matrices transposed, and we ask
// it for cᵀ = Bᵀ·Aᵀ.
struct Descriptors {
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t left, right, result;

  explicit Descriptors(const Product& product) {
    const auto set = [this](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
      const auto* bytes = static_cast<const void*>(&value);
      check_cublas(cublasLtMatmulDescSetAttribute(&matmul, attribute, bytes, sizeof value), "an attribute");
    };
    check_cublas(cublasLtMatmulDescInit(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F), "a descriptor");
    set(CUBLASLT_MATMUL_DESC_TRANSA, operation(product.b_transposed));
    set(CUBLASLT_MATMUL_DESC_TRANSB, operation(product.a_transposed));
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(product));
    if (product.vector) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.vector.data);
    if (product.before_gelu) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, product.before_gelu.data);
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, product.before_gelu.stride);
    }
    for (const auto& [layout, view] :
         {std::pair{&left, product.b}, {&right, product.a}, {&result, product.c}})
      check_cublas(cublasLtMatrixLayoutInit(layout, type_of(view), view.cols, view.rows, view.stride),
                   "a layout");
  }
};

// Empty if cuBLASLt has no algorithm of that rank.
Tuning::Setting find_algorithm(cublasLtHandle_t handle, const Product& product, int rank) {
  cublasLtMatmulPreferenceOpaque_t wishes;
  const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_cublas(cublasLtMatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof value),
                 "a preference");
  };
  check_cublas(cublasLtMatmulPreferenceInit(&wishes), "a preference");
  wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // The parts of a split product are added in fp32, and never in place.
  wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
    wish(matrix, uint32_t{16});

  Descriptors d(typical_of(product));
  cublasLtMatmulHeuristicResult_t found[Blas::kRanks];
  int count = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, &d.matmul, &d.left, &d.right, &d.result, &d.result, &wishes, Blas::kRanks, found, &count);
  if (status != CUBLAS_STATUS_SUCCESS || count <= rank || found[rank].state != CUBLAS_STATUS_SUCCESS)
    return {};
  return {std::begin(found[rank].algo.data), std::end(found[rank].algo.data)};
}

}  // namespace

bool Product::suits_algorithms() const {
  bool suits = a.dtype == DType::kBf16 && depth() > 0 && c.size() > 0;
  for (const View& view : {a, b, c})
    suits = suits && view.cols % 8 == 0 && view.stride % 8 == 0 &&
            reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  return suits;
}

std::string Product::site() const {
  constexpr const char* kEpilogues[] = {"", ".bias", ".gelu", ".slope", ".sums"};
  const Product typical = typical_of(*this);
  return concat("matmul.", a_transposed ? "t" : "n", b_transposed ? "t" : "n", ".", typical.c.rows, "x",
                typical.depth(), "x", c.cols, c.add ? ".add" : "", c.dtype == DType::kF32 ? ".fp32" : "",
                kEpilogues[epilogue], epilogue == kGelu && before_gelu ? ".kept" : "");
}

Blas::Blas(Cuda& gpu) : gpu_(gpu), workspace_(gpu.allocate(kWorkspaceBytes)) {
  cublasHandle_t handle = nullptr;
  check_cublas(cublasCreate(&handle), "cublasCreate");
  handle_.reset(handle, cublasDestroy);
  // In this order: setting the stream forgets the workspace.
  check_cublas(cublasSetStream(handle, gpu.stream()), "cublasSetStream");
  check_cublas(cublasSetWorkspace(handle, workspace_.get(), kWorkspaceBytes), "cublasSetWorkspace");
  // Otherwise a product that is split along its depth may add its parts in bf16.
  check_cublas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
               "cublasSetMathMode");
}

// As above, it asks for cᵀ = Bᵀ·Aᵀ.
void Blas::multiply(const Product& product) {
  const View &a = product.a, &b = product.b, &c = product.c;
  const float alpha = 1, beta = c.add ? 1 : 0;
  const bool tf32 = gpu_.options().tf32 && gpu_.capability() >= 80 && a.dtype == DType::kF32;
  const cublasComputeType_t compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  check_cublas(
      cublasGemmEx(handle_.get(), operation(product.b_transposed), operation(product.a_transposed),    //
                   narrow(c.cols), narrow(c.rows), narrow(product.depth()), &alpha,                    //
                   b.data, type_of(b), narrow(b.stride), a.data, type_of(a), narrow(a.stride), &beta,  //
                   c.data, type_of(c), narrow(c.stride), compute, CUBLAS_GEMM_DEFAULT),
      "a matrix product");
}

bool Blas::try_multiply(const Product& product, int rank) {
  auto* const handle = reinterpret_cast<cublasLtHandle_t>(handle_.get());  // cuBLAS's handle holds one
  const auto [stored, is_new] = gpu_.tuning->settings.try_emplace(concat(product.site(), "#", rank));
  if (is_new) stored->second = find_algorithm(handle, product, rank);
  cublasLtMatmulAlgo_t algorithm;
  if (stored->second.size() != std::size(algorithm.data)) return false;
  std::ranges::copy(stored->second, algorithm.data);

  Descriptors d(product);
  cublasLtMatmulHeuristicResult_t needs;
  const cublasStatus_t status =
      cublasLtMatmulAlgoCheck(handle, &d.matmul, &d.left, &d.right, &d.result, &d.result, &algorithm, &needs);
  if (status != CUBLAS_STATUS_SUCCESS || needs.workspaceSize > kWorkspaceBytes) return false;
  const float alpha = 1, beta = product.c.add ? 1 : 0;
  check_cublas(cublasLtMatmul(handle, &d.matmul, &alpha, product.b.data, &d.left, product.a.data, &d.right,
                              &beta, product.c.data, &d.result, product.c.data, &d.result, &algorithm,
                              workspace_.get(), kWorkspaceBytes, gpu_.stream()),
               "a matrix product");
  return true;
}

}  // namespace dlm
