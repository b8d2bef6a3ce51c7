// Products of floats, by cuBLASLt.

#include "shared/backends/cuda/libraries/libraries.h"
#include "shared/backends/cuda/plan/layouts.h"

namespace teletensor::gpu {
namespace {

// What NVIDIA advises for Hopper. A call takes only what its algorithm needs.
constexpr std::uint64_t kMaxWorkspaceBytes = std::uint64_t{32} << 20;

using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

void check(cublasStatus_t status, std::string_view doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt", doing, cublasLtGetStatusString(status), status == CUBLAS_STATUS_ALLOC_FAILED);
}

cudaDataType_t type_of(DType dtype) {
  return dtype == DType::kF64   ? CUDA_R_64F
         : dtype == DType::kF32 ? CUDA_R_32F
         : dtype == DType::kF16 ? CUDA_R_16F
                                : CUDA_R_16BF;
}

MatrixLayout layout_of(const Matrices& matrices, std::int32_t count) {
  const auto& [data, dtype, each, stride] = matrices;
  cublasLtMatrixLayout_t made = nullptr;
  check(cublasLtMatrixLayoutCreate(&made, type_of(dtype), each.rows, each.columns, each.leading),
        "describe a matrix");
  MatrixLayout owned(made);
  check(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                         sizeof count),
        "describe a batch");
  check(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
                                         sizeof stride),
        "describe a batch");
  return owned;
}

std::uint32_t alignment_of(const Matrices& matrices) {
  return blas_alignment(matrices.data, matrices.dtype, matrices.each.leading, matrices.stride);
}

Operation operation_for(const Matrices& left, const Matrices& right) {
  const bool wide = left.dtype == DType::kF64;
  cublasLtMatmulDesc_t made = nullptr;
  check(cublasLtMatmulDescCreate(&made, wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                 wide ? CUDA_R_64F : CUDA_R_32F),
        "describe a product");
  Operation owned(made);
  for (const auto& [attribute, operand] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, &left),
                                           std::pair(CUBLASLT_MATMUL_DESC_TRANSB, &right)}) {
    const std::int32_t transform = operand->each.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check(cublasLtMatmulDescSetAttribute(made, attribute, &transform, sizeof transform),
          "describe a product");
  }
  return owned;
}

// Unless it is told, the heuristic takes every address to be aligned to 256 bytes.
Preference preference_for(const Matrices& left, const Matrices& right, const Matrices& result) {
  cublasLtMatmulPreference_t made = nullptr;
  check(cublasLtMatmulPreferenceCreate(&made), "describe a search");
  Preference owned(made);
  const auto set = [made](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(made, attribute, &value, sizeof value),
          "describe a search");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspaceBytes);
  // The other schemes round partial sums to the result's dtype.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(left));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(right));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(result));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(result));
  return owned;
}

bool is_unsupported(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

}  // namespace

cublasLtHandle_t NvidiaLibraries::blas() {
  if (!blas_) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "start");
    blas_.reset(handle);
  }
  return blas_.get();
}

// It has no algorithm for bfloat16 on sm_75, for one. It caches its own choices.
bool NvidiaLibraries::multiply(const Matrices& left, const Matrices& right, const Matrices& result,
                               std::int32_t count, Run& run) {
  const Operation operation = operation_for(left, right);
  const MatrixLayout a = layout_of(left, count);
  const MatrixLayout b = layout_of(right, count);
  const MatrixLayout c = layout_of(result, count);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(blas(), operation.get(), a.get(), b.get(), c.get(), c.get(),
                                     preference_for(left, right, result).get(), 1, &best, &found);
  if (is_unsupported(status)) return false;
  check(status, "choose an algorithm");
  if (found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return false;

  const Pool::Memory workspace = run.gpu().allocate(best.workspaceSize);
  status = cublasLtMatmul(blas(), operation.get(), blas_factor(1, left.dtype), left.data, a.get(),
                          right.data, b.get(), blas_factor(0, left.dtype), result.data, c.get(),
                          result.data, c.get(), &best.algo, workspace.get(), best.workspaceSize,
                          run.stream());
  if (is_unsupported(status)) return false;
  check(status, "multiply matrices");
  return true;
}

}  // namespace teletensor::gpu
