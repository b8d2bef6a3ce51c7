// These convert floats narrower than 32 bits to and from float. Encoding rounds to nearest, ties to
// even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __HIPCC__
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_fp16.h>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TT_HOST_DEVICE __host__ __device__
#else
#define TT_HOST_DEVICE
#endif

// While a file is being compiled for the GPU, rather than for its host.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define TT_ON_GPU
#endif

namespace teletensor {

template <class To, class From>
TT_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to{};
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// The finite values of a format with that many exponent and mantissa bits. Each format has its own
// idea of infinity and NaN.
template <unsigned Exponent, unsigned Mantissa>
struct SmallFloat {
  static constexpr std::uint32_t kSign = 1U << (Exponent + Mantissa);
  static constexpr std::uint32_t kBias = (1U << (Exponent - 1)) - 1;
  static constexpr std::uint32_t kDropped = 23 - Mantissa;
  static constexpr std::uint32_t kRebias = (127 - kBias) << 23;
  static constexpr float kSubnormalsPerUnit = float(1U << (kBias - 1 + Mantissa));

  TT_HOST_DEVICE static float decode(std::uint32_t code) {
    const std::uint32_t magnitude = code & (kSign - 1);
    const float value = magnitude >> Mantissa == 0
                            ? float(magnitude) / kSubnormalsPerUnit
                            : same_bits<float>((magnitude << kDropped) + kRebias);
    return (code & kSign) != 0 ? -value : value;
  }

  // Magnitudes beyond the code `largest`, and NaN, get that code.
  TT_HOST_DEVICE static std::uint32_t encode(float value, std::uint32_t largest) {
    const auto bits = same_bits<std::uint32_t>(value);
    std::uint32_t code = bits & 0x7fffffff;
    if (code < kRebias + (1U << 23)) {
      code = std::uint32_t(std::rint(same_bits<float>(code) * kSubnormalsPerUnit));
    } else {
      code = (code - kRebias + (1U << (kDropped - 1)) - 1 + (code >> kDropped & 1)) >> kDropped;
    }
    return (code < largest ? code : largest) | (bits >> 31 != 0 ? kSign : 0);
  }
};

TT_HOST_DEVICE inline float decode_f16(std::uint32_t code) {
#ifdef TT_ON_GPU
  return __half2float(__ushort_as_half(code));
#else
  if ((code & 0x7c00) != 0x7c00) return SmallFloat<5, 10>::decode(code);
  return same_bits<float>((code & 0x8000) << 16 | 0x7f800000 | (code & 0x3ff) << 13);
#endif
}

TT_HOST_DEVICE inline std::uint16_t encode_f16(float value) {
  if (std::isnan(value)) return 0x7e00;
#ifdef TT_ON_GPU
  return __half_as_ushort(__float2half_rn(value));
#else
  return SmallFloat<5, 10>::encode(value, 0x7c00);
#endif
}

TT_HOST_DEVICE inline float decode_bf16(std::uint32_t code) { return same_bits<float>(code << 16); }

TT_HOST_DEVICE inline std::uint16_t encode_bf16(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace teletensor
