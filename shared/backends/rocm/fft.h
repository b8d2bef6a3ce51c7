// This is hipFFT, under cuFFT's names.
#pragma once

#include <hipfft/hipfft.h>

namespace teletensor::gpu {

#define TT_SAME_CALL(name) inline constexpr auto cufft##name = hipfft##name
#define TT_SAME_CODE(name) inline constexpr auto CUFFT_##name = HIPFFT_##name

using cufftComplex = hipfftComplex;
using cufftDoubleComplex = hipfftDoubleComplex;
using cufftHandle = hipfftHandle;
using cufftResult = hipfftResult;
TT_SAME_CALL(Create);
TT_SAME_CALL(Destroy);
TT_SAME_CALL(ExecC2C);
TT_SAME_CALL(ExecZ2Z);
TT_SAME_CALL(MakePlanMany64);
TT_SAME_CALL(SetAutoAllocation);
TT_SAME_CALL(SetStream);
TT_SAME_CALL(SetWorkArea);
TT_SAME_CODE(ALLOC_FAILED);
TT_SAME_CODE(C2C);
TT_SAME_CODE(FORWARD);
TT_SAME_CODE(INVALID_SIZE);
TT_SAME_CODE(NOT_SUPPORTED);
TT_SAME_CODE(SUCCESS);
TT_SAME_CODE(Z2Z);
inline constexpr auto CUFFT_INVERSE = HIPFFT_BACKWARD;

}  // namespace teletensor::gpu
