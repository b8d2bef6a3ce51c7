// These are the parts of hipFFT that we use, so that the simulator needs no ROCm. `./dev test rocm`
// compiles the same code against the real header. The constants here have other values.
#pragma once

#include <hip/hip_runtime_api.h>

enum hipfftResult {
  HIPFFT_SUCCESS,
  HIPFFT_ALLOC_FAILED,
  HIPFFT_EXEC_FAILED,
  HIPFFT_INVALID_SIZE,
  HIPFFT_NOT_SUPPORTED
};
enum hipfftType { HIPFFT_C2C, HIPFFT_Z2Z };

// These two are the signs of the exponent.
#define HIPFFT_FORWARD (-1)
#define HIPFFT_BACKWARD 1

using hipfftHandle = struct hipfftHandle_t*;
struct hipfftComplex;
struct hipfftDoubleComplex;

extern "C" {
hipfftResult hipfftCreate(hipfftHandle*);
hipfftResult hipfftDestroy(hipfftHandle);
hipfftResult hipfftExecC2C(hipfftHandle, hipfftComplex*, hipfftComplex*, int);
hipfftResult hipfftExecZ2Z(hipfftHandle, hipfftDoubleComplex*, hipfftDoubleComplex*, int);
hipfftResult hipfftMakePlanMany64(hipfftHandle, int, long long*, long long*, long long, long long,
                                  long long*, long long, long long, hipfftType, long long, size_t*);
hipfftResult hipfftSetAutoAllocation(hipfftHandle, int);
hipfftResult hipfftSetStream(hipfftHandle, hipStream_t);
hipfftResult hipfftSetWorkArea(hipfftHandle, void*);
}
