#include "shared/backends/cuda/libraries/blas.h"

#include "shared/backends/cuda/kernels/steps.h"
#include "shared/backends/cuda/routines.h"
#include "shared/kernels/indexing.h"

namespace teletensor::cuda {
namespace {

// What NVIDIA advises for Hopper. A call takes only what its algorithm needs.
constexpr std::uint64_t kMaxWorkspaceBytes = std::uint64_t{32} << 20;
// Its kernels put the batch on an axis of the grid that goes no further.
constexpr Index kMaxBatch = 65535;

using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

cudaDataType_t type_of(DType dtype) {
  return dtype == DType::kF64   ? CUDA_R_64F
         : dtype == DType::kF32 ? CUDA_R_32F
         : dtype == DType::kF16 ? CUDA_R_16F
                                : CUDA_R_16BF;
}

// An operand of one strided-batched call.
struct Matrices {
  MatrixLayout layout(std::int32_t count) const {
    cublasLtMatrixLayout_t made = nullptr;
    check(cublasLtMatrixLayoutCreate(&made, type_of(dtype), each.rows, each.columns, each.leading),
          "describe a matrix");
    MatrixLayout owned(made);
    check(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                           sizeof count),
          "describe a batch");
    check(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                           &stride, sizeof stride),
          "describe a batch");
    return owned;
  }

  std::uint32_t alignment() const { return blas_alignment(data, dtype, each.leading, stride); }

  void* data;
  DType dtype;
  BlasMatrix each;
  std::int64_t stride;
};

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
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, left.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, right.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result.alignment());
  return owned;
}

bool is_unsupported(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// False if it has no algorithm, as for bfloat16 on sm_75. It caches its own choices.
bool multiply_batch(const Matrices& left, const Matrices& right, const Matrices& result,
                    std::int32_t count, Run& run) {
  const Operation operation = operation_for(left, right);
  const MatrixLayout a = left.layout(count);
  const MatrixLayout b = right.layout(count);
  const MatrixLayout c = result.layout(count);
  const auto lock = run.gpu().lock_libraries();
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      run.gpu().blas(), operation.get(), a.get(), b.get(), c.get(), c.get(),
      preference_for(left, right, result).get(), 1, &best, &found);
  if (is_unsupported(status)) return false;
  check(status, "choose an algorithm");
  if (found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return false;

  static constexpr std::array<float, 2> kFloatFactors = {1, 0};
  static constexpr std::array<double, 2> kDoubleFactors = {1, 0};
  const auto factor = [&](std::size_t i) -> const void* {
    if (left.dtype == DType::kF64) return &kDoubleFactors[i];
    return &kFloatFactors[i];
  };
  const Pool::Memory workspace = run.gpu().allocate(best.workspaceSize);
  status = cublasLtMatmul(run.gpu().blas(), operation.get(), factor(0), left.data, a.get(),
                          right.data, b.get(), factor(1), result.data, c.get(), result.data,
                          c.get(), &best.algo, workspace.get(), best.workspaceSize, run.stream());
  if (is_unsupported(status)) return false;
  check(status, "multiply matrices");
  return true;
}

bool multiply_in_place(const Array& result, const Array& a, const Array& b, Run& run) {
  const std::array arrays = {&result, &a, &b};
  std::array<BlasMatrix, 3> each;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const std::optional<BlasMatrix> matrix = blas_transpose_of(*arrays[i]);
    if (!matrix) return false;
    each[i] = *matrix;
  }
  const Walk<3> batches = product_batches(a, b, result);
  bool able = true;
  batches.rows(0, batches.count, [&](Offsets<3> first, Index length) {
    for (Index done = 0; able && done < length; done += kMaxBatch) {
      const auto operand = [&](int i) {
        const Index stride = batches.step()[i];
        return Matrices{kernels::advanced(*arrays[i], first[i] + (done * stride)), arrays[i]->dtype,
                        each[i], stride};
      };
      able = multiply_batch(operand(2), operand(1), operand(0), std::min(kMaxBatch, length - done),
                            run);
    }
  });
  return able;
}

}  // namespace

void check(cublasStatus_t status, std::string_view doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt", doing, cublasLtGetStatusString(status), status == CUBLAS_STATUS_ALLOC_FAILED);
}

void multiply(const Array& result, const Array& a, const Array& b, Run& run) {
  const Array left = needs_packing(a, result) ? packed(a, run) : a;
  const Array right = needs_packing(b, result) ? packed(b, run) : b;
  if (!multiply_in_place(result, left, right, run)) multiply_plainly(result, left, right, run);
}

Routine matmul_routine(const ops::CheckedCall& call) {
  if (!is<ops::Matmul>(call) || !kFloats.contains(call.dtype)) return {};
  return [](const Frame& frame, Run& run) {
    multiply(frame.outputs[0], frame.array(0), frame.array(1), run);
    return true;
  };
}

}  // namespace teletensor::cuda
