// These ops take weights in the 4-bit formats of other libraries' checkpoints: NF4 and AWQ.
#pragma once

#include <algorithm>

#include "shared/ops/core/op.h"
#include "shared/tensor/small_float.h"

namespace teletensor::ops {

// What each NF4 code stands for, as a share of its block's largest magnitude.
inline constexpr std::array<float, 16> kNf4Levels = {
    -1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
    -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
    0.44070983F,   0.562617F,   0.72295684F,  1.0F};

// Where an AWQ word keeps that one of its 8 columns. Columns 0 to 7 pack to 0x75316420.
TT_HOST_DEVICE constexpr int awq_shift(int column) { return (column / 2 * 4) + (column % 2 * 16); }

inline constexpr DTypes kPackedFloats = kHalves | DTypes{DType::kF32};

// How many of a weight's outputs to unpack at a time, for a product that goes by way of floats. It
// is an eighth of a large weight, and never over half of one that can be divided.
inline std::int64_t outputs_per_tile(std::int64_t outputs, std::int64_t inputs) {
  const std::int64_t worthwhile = (1 << 16) / std::max<std::int64_t>(inputs, 1);
  const std::int64_t wanted = std::min(std::max(outputs / 8, worthwhile), outputs / 2);
  return std::max<std::int64_t>(wanted / 8 * 8, 8);
}

// Checks `tensor codes, tensor absmax, int block, int offset`, from that argument on.
inline void check_nf4(const Arguments& call, std::size_t first, std::int64_t count) {
  const Layout& codes = call.tensor(first);
  const Layout& absmax = call.tensor(first + 1);
  const std::int64_t block = call.integer(first + 2);
  const std::int64_t offset = call.integer(first + 3);
  require(block > 0 && offset >= 0, "the block size ", block, " or the offset ", offset,
          " is too small");
  require_dtype(codes, {DType::kU8}, "the codes");
  require_dtype(absmax, {DType::kF32}, "the maxima");
  const std::int64_t last = checked_add(offset, count) - 1;
  require(codes.sizes().size() == 1 && absmax.sizes().size() == 1 &&
              (count == 0 || (codes.sizes()[0] > last / 2 && absmax.sizes()[0] > last / block)),
          codes, " and ", absmax, " don't hold ", count, " values from ", offset,
          " on, in blocks of ", block);
}

// Checks `tensor qweight, tensor qzeros, tensor scales`, and returns [inputs, outputs].
inline Shape check_awq(const Arguments& call, std::size_t first) {
  require_dtype(call.tensor(first), {DType::kI32}, "qweight");
  require_dtype(call.tensor(first + 1), {DType::kI32}, "qzeros");
  require_dtype(call.tensor(first + 2), kPackedFloats, "the scales");
  const Shape& words = call.sizes(first);
  const Shape& zeros = call.sizes(first + 1);
  require(words.size() == 2 && zeros.size() == 2 && words[1] == zeros[1] &&
              call.sizes(first + 2) == Shape{zeros[0], checked_multiply(words[1], 8)},
          call.tensor(first), ", ", call.tensor(first + 1), " and ", call.tensor(first + 2),
          " are not [K, N / 8], [K / G, N / 8] and [K / G, N]");
  require(words[0] == 0 || (zeros[0] > 0 && words[0] % zeros[0] == 0), words[0],
          " inputs don't divide into ", zeros[0], " groups");
  return {words[0], 8 * words[1]};
}

struct Nf4Unpack {
  static Layouts shape(const Arguments& call, DType dtype) {
    check_nf4(call, 0, count_elements(call.integers(4)));
    return {contiguous_layout(dtype, call.integers(4))};
  }
  static constexpr OpInfo info{
      "nf4_unpack", "tensor codes, tensor absmax, int block, int offset, int[] shape, dtype dtype",
      kPackedFloats, shape,
      "The values from `offset` on. Each is its code's level times its block's maximum, and a "
      "byte's high nibble comes first."};
};

struct Nf4Linear {
  static Layouts shape(const Arguments& call, DType dtype) {
    const Shape& x = call.sizes(0);
    require(x.size() == 2, call.tensor(0), " is not a matrix");
    check_nf4(call, 1, count_elements(Shape{call.integer(5), x[1]}));
    return {contiguous_layout(dtype, {x[0], call.integer(5)})};
  }
  static constexpr OpInfo info{
      "nf4_linear", "data x, tensor codes, tensor absmax, int block, int offset, int outputs",
      kPackedFloats, shape, "[M, K] times the transpose of those values, as [outputs, K]."};
};

struct AwqUnpack {
  static Layouts shape(const Arguments& call, DType dtype) {
    return {contiguous_layout(dtype, check_awq(call, 0))};
  }
  static constexpr OpInfo info{"awq_unpack",
                               "tensor qweight, tensor qzeros, tensor scales, dtype dtype",
                               kPackedFloats, shape, "(code - zero) * scale, as [K, N]."};
};

struct AwqLinear {
  static Layouts shape(const Arguments& call, DType dtype) {
    const Shape& x = call.sizes(0);
    const Shape weight = check_awq(call, 1);
    require(x.size() == 2 && x[1] == weight[0], "inner sizes differ: ", Listed{x}, " x ",
            Listed{weight});
    return {contiguous_layout(dtype, {x[0], weight[1]})};
  }
  static constexpr OpInfo info{"awq_linear", "data x, tensor qweight, tensor qzeros, tensor scales",
                               kPackedFloats, shape, "[M, K] times those values."};
};

inline constexpr OpList<Nf4Unpack, Nf4Linear, AwqUnpack, AwqLinear> kPackedOps;

}  // namespace teletensor::ops
