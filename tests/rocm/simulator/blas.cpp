// rocBLAS, by its definition.

#include <rocblas/rocblas.h>

#include "tests/gpu/simulator/product.h"

using namespace teletensor;
using namespace teletensor::simulator;

namespace {

DType dtype_of(rocblas_datatype type) {
  return type == rocblas_datatype_f64_r   ? DType::kF64
         : type == rocblas_datatype_f32_r ? DType::kF32
         : type == rocblas_datatype_f16_r ? DType::kF16
                                          : DType::kBF16;
}

}  // namespace

// NOLINTBEGIN(readability-*, bugprone-reserved-identifier): the names are AMD's
struct _rocblas_handle {
  int gpu = current_gpu();
  hipStream_t stream = nullptr;
  bool has_workspace = false;
  rocblas_atomics_mode atomics = rocblas_atomics_allowed;
};

extern "C" {

const char* rocblas_status_to_string(rocblas_status) { return "a simulated failure"; }

rocblas_status rocblas_create_handle(rocblas_handle* handle) {
  *handle = new _rocblas_handle;
  return rocblas_status_success;
}

rocblas_status rocblas_destroy_handle(rocblas_handle handle) {
  delete handle;
  return rocblas_status_success;
}

rocblas_status rocblas_set_atomics_mode(rocblas_handle handle, rocblas_atomics_mode mode) {
  handle->atomics = mode;
  return rocblas_status_success;
}

rocblas_status rocblas_set_stream(rocblas_handle handle, hipStream_t stream) {
  handle->stream = stream;
  return rocblas_status_success;
}

rocblas_status rocblas_set_workspace(rocblas_handle handle, void* data, std::size_t size_bytes) {
  require_on_gpu(data, size_bytes);
  handle->has_workspace = true;
  return rocblas_status_success;
}

// The sizes are those of the product, after any transposing. Some shapes have no kernel.
rocblas_status rocblas_gemm_strided_batched_ex(
    rocblas_handle handle, rocblas_operation on_a, rocblas_operation on_b, int m, int n, int k,
    const void* alpha, const void* a, rocblas_datatype a_type, int a_leading, int64_t a_stride,
    const void* b, rocblas_datatype b_type, int b_leading, int64_t b_stride, const void* beta,
    const void* c, rocblas_datatype c_type, int c_leading, int64_t c_stride, void* d,
    rocblas_datatype d_type, int d_leading, int64_t d_stride, int count, rocblas_datatype sums,
    rocblas_gemm_algo, int32_t, uint32_t) {
  require(handle->gpu == current_gpu(), "a handle's GPU is current");
  require(handle->has_workspace || !is_captured(handle->stream), "a graph must not own memory");
  require(handle->atomics == rocblas_atomics_not_allowed, "results must repeat");
  require(c == d && c_type == d_type && c_leading == d_leading && c_stride == d_stride,
          "a result in place has one layout");
  require(a_type == b_type && (d_type == a_type || d_type == sums) &&
              sums == (a_type == rocblas_datatype_f64_r ? a_type : rocblas_datatype_f32_r),
          "the types are among those of its manual, with wide sums");
  if (m == 3) return rocblas_status_not_implemented;
  const bool turns_a = on_a == rocblas_operation_transpose;
  const bool turns_b = on_b == rocblas_operation_transpose;
  const Matrix left(a, dtype_of(a_type), turns_a ? Shape{count, k, m} : Shape{count, m, k},
                    a_leading, a_stride, turns_a);
  const Matrix right(b, dtype_of(b_type), turns_b ? Shape{count, n, k} : Shape{count, k, n},
                     b_leading, b_stride, turns_b);
  const Matrix result(d, dtype_of(d_type), {count, m, n}, d_leading, d_stride, false);
  return enqueue_product(left, right, result, alpha, beta, dtype_of(sums), handle->stream)
             ? rocblas_status_success
             : rocblas_status_internal_error;
}
}
// NOLINTEND(readability-*, bugprone-reserved-identifier)
