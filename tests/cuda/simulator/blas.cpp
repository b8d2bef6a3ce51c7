// cuBLASLt, by its definition.

#include <cublasLt.h>

#include <map>

#include "shared/backends/gpu/plan/geometry.h"
#include "tests/gpu/simulator/product.h"

using namespace teletensor;
using namespace teletensor::simulator;
using kernels::Index;

namespace {

constexpr std::size_t kWorkspaceBytes = 1024;

// Any of cuBLASLt's descriptors.
struct Attributes {
  cublasStatus_t set(int name, const void* value, std::size_t size_bytes, std::size_t expected) {
    if (size_bytes != expected) return CUBLAS_STATUS_INVALID_VALUE;
    std::memcpy(&(values[name] = 0), value, size_bytes);
    return CUBLAS_STATUS_SUCCESS;
  }

  std::map<int, Index> values;
};

Attributes& attributes(void* descriptor) { return *static_cast<Attributes*>(descriptor); }

template <class Handle>
cublasStatus_t create(Handle* handle, std::map<int, Index> values) {
  *handle = reinterpret_cast<Handle>(new Attributes{std::move(values)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* descriptor) {
  delete &attributes(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

Matrix matrix_of(const void* first, cublasLtMatrixLayout_t layout, bool transposed,
                 Index alignment) {
  std::map<int, Index>& given = attributes(layout).values;
  const Index type = given[CUBLASLT_MATRIX_LAYOUT_TYPE];
  require(gpu::is_aligned(first, alignment), "a matrix is as aligned as was promised");
  return {first,
          type == CUDA_R_64F   ? DType::kF64
          : type == CUDA_R_32F ? DType::kF32
          : type == CUDA_R_16F ? DType::kF16
                               : DType::kBF16,
          {given[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT], given[CUBLASLT_MATRIX_LAYOUT_ROWS],
           given[CUBLASLT_MATRIX_LAYOUT_COLS]},
          given[CUBLASLT_MATRIX_LAYOUT_LD],
          given[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET],
          transposed};
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's
extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t) { return "a simulated failure"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, {}); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t own) { return destroy(own); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t own) { return destroy(own); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t own) {
  return destroy(own);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t columns,
                                          Index leading) {
  return create(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                         {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                         {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                         {CUBLASLT_MATRIX_LAYOUT_LD, leading},
                         {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1}});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t,
                                        cudaDataType_t scale) {
  return create(operation, {{CUBLASLT_MATMUL_DESC_SCALE_TYPE, scale}});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, {{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 256},
                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 256},
                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 256}});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, std::size_t size) {
  return attributes(layout).set(name, value, size,
                                name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? 4 : 8);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, std::size_t size) {
  return attributes(operation).set(name, value, size, 4);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, std::size_t size) {
  return attributes(preference)
      .set(name, value, size, name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

// An algorithm is the alignments that it needs. Some shapes have none, as some GPUs do.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  if (attributes(a).values[CUBLASLT_MATRIX_LAYOUT_ROWS] == 3) return CUBLAS_STATUS_NOT_SUPPORTED;
  std::map<int, Index>& wanted = attributes(preference).values;
  results[0] = {{{std::uint64_t(wanted[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]),
                  std::uint64_t(wanted[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES]),
                  std::uint64_t(wanted[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES])}},
                kWorkspaceBytes};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void*, cublasLtMatrixLayout_t, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, std::size_t,
                              cudaStream_t stream) {
  std::map<int, Index>& how = attributes(operation).values;
  const Matrix a = matrix_of(a_data, a_layout, how[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T,
                             algorithm->data[0]);
  const Matrix b = matrix_of(b_data, b_layout, how[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T,
                             algorithm->data[1]);
  const Matrix d = matrix_of(d_data, d_layout, false, algorithm->data[2]);
  const DType scale =
      how[CUBLASLT_MATMUL_DESC_SCALE_TYPE] == CUDA_R_64F ? DType::kF64 : DType::kF32;
  require_on_gpu(workspace, kWorkspaceBytes);
  return enqueue_product(a, b, d, alpha, beta, scale, stream) ? CUBLAS_STATUS_SUCCESS
                                                              : CUBLAS_STATUS_EXECUTION_FAILED;
}
}
// NOLINTEND(readability-*)
