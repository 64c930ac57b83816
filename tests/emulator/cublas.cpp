// The stand-in for cuBLAS and cuBLASLt: column-major, queued on a stream, and as strict as the manual.

#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <span>
#include <vector>

#include "engine/view.h"
#include "tests/emulator/capture.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/stream.h"

using namespace dlm;
using namespace dlm::emulator;

// Never freed, so that a late use is caught.
struct cublasContext {
  int device = current_device;
  bool destroyed = false;
  cudaStream_t stream = nullptr;
  std::span<char> workspace;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

namespace {

constexpr size_t kSmallestWorkspace = 16 << 10;

template <class... Parts>
cublasStatus_t refuse(cublasStatus_t status, const Parts&... why) {
  report(concat("cuBLAS: ", why...));
  return status;
}

cublasContext& opened(cublasHandle_t handle) {
  if (handle == nullptr || handle->destroyed) fault("a cuBLAS handle is used outside its life");
  if (handle->device != current_device) fault("a cuBLAS handle is used on another GPU than it was made on");
  return *handle;
}

// A column-major matrix, held as the row-major view of its columns.
struct Matrix {
  View columns;
  bool transposed;

  // `rows` and `cols` are those of the matrix as it enters the product.
  Matrix(const void* data, cudaDataType type, int leading, int rows, int cols, cublasOperation_t operation)
      : columns{const_cast<void*>(data), cols, rows, leading,
                type == CUDA_R_16BF ? DType::kBf16 : DType::kF32},
        transposed(operation == CUBLAS_OP_T) {
    if (transposed) std::swap(columns.rows, columns.cols);
  }

  float at(int row, int col) const { return transposed ? columns.get(row, col) : columns.get(col, row); }
  bool leading_dimension_fits() const { return columns.stride >= std::max<int64_t>(columns.cols, 1); }

  // Matrices may interleave, as two ranges of one tensor's columns do.
  bool overlaps(const Matrix& other) const {
    const View& theirs = other.columns;
    if (columns.size() == 0 || theirs.size() == 0) return false;
    const int64_t own_size = size_of(columns.dtype), size = size_of(theirs.dtype);
    int64_t start = reinterpret_cast<intptr_t>(columns.data) - reinterpret_cast<intptr_t>(theirs.data);
    for (int64_t i = 0; i < columns.rows; ++i, start += columns.stride * own_size) {
      const int64_t past_first = start - theirs.cols * size, pitch = theirs.stride * size;
      const int64_t next = past_first < 0 ? 0 : past_first / pitch + 1;  // their first to end after `start`
      if (next < theirs.rows && next * pitch < start + columns.cols * own_size) return true;
    }
    return false;
  }

  void check_memory() const {
    if (columns.size() == 0) return;
    const int element = size_of(columns.dtype);
    if (reinterpret_cast<uintptr_t>(columns.data) % element != 0) fault("misaligned matrix given to cuBLAS");
    check_device_range("cuBLAS", columns.data,
                       ((columns.rows - 1) * columns.stride + columns.cols) * element);
  }
};

// TF32 keeps ten bits of the fraction.
float to_tf32(float x) { return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x1000) & 0xFFFFE000); }

// Each sum starts from term `first`, so that algorithms differ in their last bits.
void gemm(const Matrix& a, const Matrix& b, const Matrix& c, int k, float alpha, float beta, bool tf32,
          int first = 0, const std::function<float(float sum, int row, int col)>& epilogue = {}) {
  for (const Matrix* matrix : {&a, &b, &c}) matrix->check_memory();
  if (c.overlaps(a) || c.overlaps(b)) fault("a product's result overlaps one of its operands");
  const auto operand = [tf32](float x) { return tf32 ? to_tf32(x) : x; };
  const int m = static_cast<int>(c.columns.cols), n = static_cast<int>(c.columns.rows);
  std::vector<float> packed_a(size_t{1} * m * k), sums(m);
  for (int l = 0; l < k; ++l) {
    for (int i = 0; i < m; ++i) packed_a[size_t{1} * l * m + i] = operand(a.at(i, l));
  }
  for (int j = 0; j < n; ++j) {
    std::fill(sums.begin(), sums.end(), 0);
    for (int term = 0; term < k; ++term) {
      const int l = (first + term) % k;
      const float factor = operand(b.at(l, j));
      const float* column = packed_a.data() + size_t{1} * l * m;
      float* sum = sums.data();
#pragma omp simd
      for (int i = 0; i < m; ++i) sum[i] += column[i] * factor;
    }
    for (int i = 0; i < m; ++i) {
      const float sum = alpha * sums[i] + (beta == 0 ? 0 : beta * c.at(i, j));
      c.columns.put(j, i, epilogue ? epilogue(sum, i, j) : sum);
    }
  }
}

// cuBLASLt offers this many algorithms. The last takes only an even number of columns.
constexpr int kAlgorithms = 5;

template <class Value>
cublasStatus_t set(Value& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof(Value)) return refuse(CUBLAS_STATUS_INVALID_VALUE, "an attribute of the wrong size");
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

bool has_vector(cublasLtEpilogue_t kind) {
  return kind != CUBLASLT_EPILOGUE_DEFAULT && kind != CUBLASLT_EPILOGUE_DGELU;
}
bool has_aux(cublasLtEpilogue_t kind) {
  return kind == CUBLASLT_EPILOGUE_GELU_AUX_BIAS || kind == CUBLASLT_EPILOGUE_DGELU;
}

// The engine takes a refusal for the lack of an algorithm, so a malformed request is a fault here.
void check_request(cublasLtHandle_t handle, cublasLtMatmulDesc_t op, cublasLtMatrixLayout_t a,
                   cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
  opened(reinterpret_cast<cublasHandle_t>(handle));
  const auto sides = [](cublasLtMatrixLayout_t layout, cublasOperation_t operation) {
    if (layout->leading < layout->rows || layout->leading % 8 != 0)
      fault("cuBLASLt: a leading dimension of ", layout->leading, " for columns of ", layout->rows);
    return operation == CUBLAS_OP_T ? std::pair(layout->cols, layout->rows)
                                    : std::pair(layout->rows, layout->cols);
  };
  const auto [m, k] = sides(a, op->transa);
  const auto [depth, n] = sides(b, op->transb);
  if (k != depth || sides(d, CUBLAS_OP_N) != std::pair(m, n) || c != d)
    fault("cuBLASLt: the shapes do not fit");
  if (a->type != CUDA_R_16BF || b->type != CUDA_R_16BF || current_gpu().capability < 80)
    fault("cuBLASLt: the stand-in multiplies only bf16, which needs sm_80");
  if (has_vector(op->epilogue) && op->vector == nullptr) fault("cuBLASLt: the epilogue has no bias");
  if (has_aux(op->epilogue) && (op->aux == nullptr || op->aux_leading < m || op->aux_leading % 8 != 0))
    fault("cuBLASLt: the epilogue's auxiliary matrix is absent or misshapen");
}

bool takes(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatrixLayout_t result) {
  return algorithm.data[0] + (result->cols % 2) < kAlgorithms;
}

// The manual's tanh form, with its value and its slope.
std::pair<float, float> gelu(double x) {
  const double root = std::sqrt(2 / M_PI), t = std::tanh(root * (x + 0.044715 * x * x * x));
  return {x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x) / 2};
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return "success";
  if (status == CUBLAS_STATUS_INVALID_VALUE) return "invalid value";
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "failed";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  if (refuse_while_capturing("cublasCreate") != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  static auto& all = *new std::deque<cublasContext>;
  *handle = &all.emplace_back();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  if (refuse_while_capturing("cublasDestroy") != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  synchronise_device();
  opened(handle).destroyed = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  opened(handle).stream = stream;
  handle->workspace = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0 || !is_device_memory(workspace, bytes)) {
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "a workspace must be device memory, aligned to 256 bytes");
  }
  opened(handle).workspace = {static_cast<char*>(workspace), bytes};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  opened(handle).mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute, cublasGemmAlgo_t) {
  const Matrix left(a, a_type, lda, m, k, transa), right(b, b_type, ldb, k, n, transb);
  const Matrix result(c, c_type, ldc, m, n, CUBLAS_OP_N);
  const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32, bf16 = a_type == CUDA_R_16BF;
  if (std::min({m, n, k}) < 0) return refuse(CUBLAS_STATUS_INVALID_VALUE, "a negative size");
  for (const void* factor : {alpha, beta}) {
    if (factor == nullptr || is_device_memory(factor, 1))
      return refuse(CUBLAS_STATUS_INVALID_VALUE, "alpha and beta must be on the host");
  }
  for (const Matrix* matrix : {&left, &right, &result}) {
    if (matrix->leading_dimension_fits()) continue;
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "a leading dimension of ", matrix->columns.stride,
                  " for columns of ", matrix->columns.cols);
  }
  if (a_type != b_type || (c_type == CUDA_R_16BF && !bf16) || (tf32 && bf16)) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "no product has this combination of types");
  }
  if ((bf16 || tf32) && current_gpu().capability < 80) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "bf16 and TF32 need sm_80");
  }
  // The real library accepts these two, and its results then depend on more than its operands.
  const std::span<char> workspace = opened(handle).workspace;
  if (workspace.empty()) fault("cuBLAS has no workspace of its own; setting the stream forgets it");
  if (c_type == CUDA_R_16BF && handle->mode != CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) {
    fault("cuBLAS may add partial sums in bf16 in this math mode");
  }
  if (workspace.size() < kSmallestWorkspace)
    return refuse(CUBLAS_STATUS_ALLOC_FAILED, "a workspace below 16 KiB may be too small");
  const auto run = [=, scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta)] {
    check_device_range("cuBLAS's workspace", workspace.data(), workspace.size());
    gemm(left, right, result, k, scale, kept, tf32);
  };
  // How many kernels a product takes depends on all of this.
  const std::string shape =
      concat(m, " ", n, " ", k, " ", +transa, +transb, +a_type, +c_type, tf32 ? "t" : "");
  const cudaError_t status = enqueue(handle->stream, Kind::kBlas, run, shape);
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t op,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return set(op->transa, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return set(op->transb, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(op->epilogue, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return set(op->vector, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER) return set(op->aux, value, bytes);
  return set(op->aux_leading, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(wishes->workspace, value, bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(wishes->reductions, value, bytes);
  return set(wishes->alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t op,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  check_request(handle, op, a, b, c, d);
  if (wishes->reductions != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
    fault("cuBLASLt may add partial sums in bf16 with these preferences");
  *count = std::min(wanted, kAlgorithms);
  for (int i = 0; i < *count; ++i) {
    results[i] = {{{static_cast<uint64_t>(i), std::ranges::max(wishes->alignments), wishes->workspace,
                    UINT64_MAX - op->epilogue}},
                  wishes->workspace,
                  CUBLAS_STATUS_SUCCESS};
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t op,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algorithm,
                                       cublasLtMatmulHeuristicResult_t* result) {
  check_request(handle, op, a, b, c, d);
  if (algorithm->data[3] != UINT64_MAX - op->epilogue) fault("cuBLASLt: an algorithm for another epilogue");
  result->workspaceSize = algorithm->data[2];
  return takes(*algorithm, d) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t op, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  check_request(handle, op, a_layout, b_layout, c_layout, d_layout);
  if (c != d) fault("cuBLASLt: the stand-in adds only in place");
  for (const void* matrix :
       {a, b, c, static_cast<const void*>(op->vector), static_cast<const void*>(op->aux)}) {
    if (reinterpret_cast<uintptr_t>(matrix) % algorithm->data[1] != 0)
      fault("cuBLASLt: a matrix is less aligned than the preferences said");
  }
  if (!takes(*algorithm, d_layout) || workspace_bytes < algorithm->data[2])
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "the algorithm does not take this product");

  const cublasLtEpilogue_t kind = op->epilogue;
  const int m = d_layout->rows, n = d_layout->cols,
            k = op->transa == CUBLAS_OP_T ? a_layout->rows : a_layout->cols;
  const int length = !has_vector(kind) ? 0 : kind == CUBLASLT_EPILOGUE_BGRADB ? n : m;
  const Matrix left(a, a_layout->type, a_layout->leading, m, k, op->transa),
      right(b, b_layout->type, b_layout->leading, k, n, op->transb),
      result(d, d_layout->type, d_layout->leading, m, n, CUBLAS_OP_N),
      vector(op->vector, d_layout->type, length, length, 1, CUBLAS_OP_N),
      aux(op->aux, d_layout->type, static_cast<int>(op->aux_leading), has_aux(kind) ? m : 0, n, CUBLAS_OP_N);
  const auto epilogue = [=](float sum, int row, int col) {
    if (kind == CUBLASLT_EPILOGUE_DEFAULT || kind == CUBLASLT_EPILOGUE_BGRADB) return sum;
    if (kind == CUBLASLT_EPILOGUE_DGELU) return sum * gelu(aux.at(row, col)).second;
    sum += vector.at(row, 0);
    if (has_aux(kind)) aux.columns.put(col, row, sum);
    return kind == CUBLASLT_EPILOGUE_BIAS ? sum : gelu(sum).first;
  };
  const int id = static_cast<int>(algorithm->data[0]);
  const auto run = [=, scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta)] {
    check_device_range("cuBLAS's workspace", workspace, workspace_bytes);
    vector.check_memory();
    aux.check_memory();
    if (result.overlaps(aux)) fault("a product's result overlaps one of its operands");
    gemm(left, right, result, k, scale, kept, false, id * k / kAlgorithms, epilogue);
    for (int col = 0; kind == CUBLASLT_EPILOGUE_BGRADB && col < n; ++col) {
      float sum = 0;
      for (int l = 0; l < k; ++l) sum += right.at(l, col);
      vector.columns.put(0, col, sum);
    }
  };
  const cudaError_t status =
      enqueue(stream, Kind::kBlas, run, concat(m, " ", n, " ", k, " ", +kind, " ", id));
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
