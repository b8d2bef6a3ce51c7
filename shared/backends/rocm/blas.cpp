// Products of floats, by rocBLAS. Convolutions and attention are left to the shared routines.

#include <rocblas/rocblas.h>

#include "shared/backends/gpu/routines.h"

namespace teletensor::gpu {
namespace {

// Left to itself it would allocate as it goes, which a graph can't repeat.
constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20;

void check(rocblas_status status, std::string_view doing) {
  if (status == rocblas_status_success || status == rocblas_status_perf_degraded) return;
  fail("rocBLAS", doing, rocblas_status_to_string(status), status == rocblas_status_memory_error);
}

rocblas_datatype type_of(DType dtype) {
  return dtype == DType::kF64   ? rocblas_datatype_f64_r
         : dtype == DType::kF32 ? rocblas_datatype_f32_r
         : dtype == DType::kF16 ? rocblas_datatype_f16_r
                                : rocblas_datatype_bf16_r;
}

rocblas_operation operation_on(const Matrices& operand) {
  return operand.each.transposed ? rocblas_operation_transpose : rocblas_operation_none;
}

class AmdLibraries final : public Libraries {
 public:
  void start() override {
    if (blas_) return;
    void* workspace = nullptr;
    gpu::check(cudaMalloc(&workspace, kWorkspaceBytes), "start rocBLAS");
    workspace_.reset(workspace);
    rocblas_handle made = nullptr;
    check(rocblas_create_handle(&made), "start");
    Handle handle(made);
    check(rocblas_set_workspace(made, workspace, kWorkspaceBytes), "start");
    // So that results repeat bit for bit.
    check(rocblas_set_atomics_mode(made, rocblas_atomics_not_allowed), "start");
    blas_ = std::move(handle);
  }

  bool multiply(const Matrices& left, const Matrices& right, const Matrices& result,
                std::int32_t count, Run& run) override {
    start();
    check(rocblas_set_stream(blas_.get(), run.stream()), "multiply matrices");
    const DType sums = left.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
    const rocblas_status status = rocblas_gemm_strided_batched_ex(
        blas_.get(), operation_on(left), operation_on(right), result.each.rows, result.each.columns,
        left.each.transposed ? left.each.rows : left.each.columns, blas_factor(1, sums), left.data,
        type_of(left.dtype), left.each.leading, left.stride, right.data, type_of(right.dtype),
        right.each.leading, right.stride, blas_factor(0, sums), result.data, type_of(result.dtype),
        result.each.leading, result.stride, result.data, type_of(result.dtype), result.each.leading,
        result.stride, count, type_of(sums), rocblas_gemm_algo_standard, 0, 0);
    if (status == rocblas_status_not_implemented || status == rocblas_status_memory_error)
      return false;
    check(status, "multiply matrices");
    return true;
  }

 private:
  using Handle = Owned<rocblas_handle, rocblas_destroy_handle>;

  Owned<void*, cudaFree> workspace_;
  Handle blas_;
};

}  // namespace

std::unique_ptr<Libraries> Libraries::make() { return std::make_unique<AmdLibraries>(); }

Routine vendor_routine(const ops::CheckedCall& /*call*/) { return {}; }

}  // namespace teletensor::gpu
