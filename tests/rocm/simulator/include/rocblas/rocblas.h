// These are the parts of rocBLAS that we use, so that the simulator needs no ROCm. `./dev test
// rocm` compiles the same code against the real header. The constants here have other values.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdint>

enum rocblas_status {
  rocblas_status_success,
  rocblas_status_internal_error,
  rocblas_status_memory_error,
  rocblas_status_not_implemented,
  rocblas_status_perf_degraded
};
enum rocblas_datatype {
  rocblas_datatype_bf16_r,
  rocblas_datatype_f16_r,
  rocblas_datatype_f32_r,
  rocblas_datatype_f64_r
};
enum rocblas_operation { rocblas_operation_none, rocblas_operation_transpose };
enum rocblas_atomics_mode { rocblas_atomics_not_allowed, rocblas_atomics_allowed };
enum rocblas_gemm_algo { rocblas_gemm_algo_standard };

using rocblas_handle = struct _rocblas_handle*;

extern "C" {
const char* rocblas_status_to_string(rocblas_status);
rocblas_status rocblas_create_handle(rocblas_handle*);
rocblas_status rocblas_destroy_handle(rocblas_handle);
rocblas_status rocblas_set_atomics_mode(rocblas_handle, rocblas_atomics_mode);
rocblas_status rocblas_set_stream(rocblas_handle, hipStream_t);
rocblas_status rocblas_set_workspace(rocblas_handle, void*, size_t);
rocblas_status rocblas_gemm_strided_batched_ex(
    rocblas_handle, rocblas_operation, rocblas_operation, int, int, int, const void*, const void*,
    rocblas_datatype, int, int64_t, const void*, rocblas_datatype, int, int64_t, const void*,
    const void*, rocblas_datatype, int, int64_t, void*, rocblas_datatype, int, int64_t, int,
    rocblas_datatype, rocblas_gemm_algo, int32_t, uint32_t);
}
