// These are the codes of the symmetric quantization formats. A value is its code's number times a
// scale.
#pragma once

#include "shared/tensor/small_float.h"
#include "teletensor/dtype.h"

namespace teletensor {

inline constexpr int kQuantFormatCount = int(QuantFormat::kE2M1) + 1;

struct Codebook {
  QuantFormat format;
  int bits;
  float lowest;
  float highest;

  static constexpr Codebook of(QuantFormat format) {
    if (format == QuantFormat::kE4M3) return {format, 8, -448, 448};
    if (format == QuantFormat::kE5M2) return {format, 8, -57344, 57344};
    if (format == QuantFormat::kE2M1) return {format, 4, -6, 6};
    // The integer formats come in pairs: the full range, then the restricted one.
    const int bits = 8 >> (int(format) / 2);
    const auto highest = float((1 << (bits - 1)) - 1);
    return {format, bits, int(format) % 2 == 0 ? -highest - 1 : -highest, highest};
  }

  // What a block's largest magnitude is scaled to.
  constexpr float reach() const { return (highest - lowest) / 2; }

  TT_HOST_DEVICE int codes_per_byte() const { return 8 / bits; }

  std::int64_t packed_bytes(std::int64_t count) const {
    return (count / codes_per_byte()) + (count % codes_per_byte() != 0 ? 1 : 0);
  }

  // Saturates. NaN becomes 0: it is the scale that carries a block's NaN.
  TT_HOST_DEVICE std::uint32_t encode(float number) const {
    if (std::isnan(number)) return 0;
    if (format == QuantFormat::kE4M3) return SmallFloat<4, 3>::encode(number, 0x7e);
    if (format == QuantFormat::kE5M2) return SmallFloat<5, 2>::encode(number, 0x7b);
    if (format == QuantFormat::kE2M1) return SmallFloat<2, 1>::encode(number, 0x7);
    const float nearest = std::rint(std::fmin(std::fmax(number, lowest), highest));
    return std::uint32_t(int(nearest)) & ((1U << bits) - 1);
  }

  TT_HOST_DEVICE float decode(std::uint32_t code) const {
    if (format == QuantFormat::kE4M3) {
      return (code & 0x7f) == 0x7f ? NAN : SmallFloat<4, 3>::decode(code);
    }
    if (format == QuantFormat::kE5M2) return decode_f16(code << 8);
    if (format == QuantFormat::kE2M1) return SmallFloat<2, 1>::decode(code);
    const int sign = 1 << (bits - 1);
    return float((int(code) ^ sign) - sign);
  }
};

}  // namespace teletensor
