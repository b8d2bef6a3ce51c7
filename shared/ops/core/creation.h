// These ops make a tensor, or the same values in another form.
#pragma once

#include "shared/ops/core/op.h"
#include "shared/tensor/quantization.h"

namespace teletensor::ops {

inline Layouts of_given_shape(const Arguments& call, DType dtype) {
  return {contiguous_layout(dtype, call.integers(0))};
}

struct Full {
  static constexpr OpInfo info{"full", "int[] shape, dtype dtype, number value", kCoreDTypes,
                               of_given_shape, "The value everywhere."};
};

struct Arange {
  static constexpr OpInfo info{"arange", "int[] shape, dtype dtype, number start, number step",
                               kNumbers, of_given_shape, "start + i * step, for element i."};
};

struct Rand {
  static constexpr OpInfo info{.name = "rand",
                               .parameters = "int[] shape, dtype dtype",
                               .dtypes = kFloats,
                               .shape = of_given_shape,
                               .summary = "Uniform in [0, 1).",
                               .seeded = true};
};

struct Randn {
  static constexpr OpInfo info{.name = "randn",
                               .parameters = "int[] shape, dtype dtype",
                               .dtypes = kFloats,
                               .shape = of_given_shape,
                               .summary = "Standard normal.",
                               .seeded = true};
};

struct Randint {
  static Layouts shape(const Arguments& call, DType dtype) {
    require(call.integer(2) < call.integer(3), "the range from ", call.integer(2), " to ",
            call.integer(3), " is empty");
    return of_given_shape(call, dtype);
  }
  static constexpr OpInfo info{.name = "randint",
                               .parameters = "int[] shape, dtype dtype, int low, int high",
                               .dtypes = kIntegers,
                               .shape = shape,
                               .summary = "Uniform in [low, high).",
                               .seeded = true};
};

struct Cast {
  static Layouts shape(const Arguments& call, DType /*dtype*/) {
    return {contiguous_layout(call.dtype(1), call.sizes(0))};
  }
  static constexpr OpInfo info{
      "cast", "data x, dtype dtype", kCoreDTypes, shape,
      "A copy in that dtype. `x` may be on another of the backend's devices."};
};

struct Assign {
  static Layouts shape(const Arguments& call, DType /*dtype*/) {
    const Layout& target = call.tensor(0);
    for (std::size_t axis = 0; axis < target.sizes().size() && target.extent_bytes() > 0; ++axis) {
      require(target.sizes()[axis] <= 1 || target.strides()[axis] > 0, "the target ", target,
              " is expanded along axis ", axis, ", so its elements share memory; clone it first");
    }
    if (call.is_tensor(1))
      broadcast_strides(call.sizes(1), call.tensor(1).strides(), target.sizes());
    return {};
  }
  static constexpr OpInfo info{
      "assign", "target x, value source", kCoreDTypes, shape,
      "Overwrites `x` with the broadcast source. No other op changes a tensor."};
};

// The codebook of argument `i`, given that `block` elements of `count` share each of the scales.
inline Codebook checked_codebook(const Arguments& call, std::size_t i, std::int64_t count) {
  const std::int64_t format = call.integer(i);
  const std::int64_t block = call.integer(i + 1);
  const Layout& scales = call.tensor(1);
  require(format >= 0 && format < kQuantFormatCount, "there is no format ", format);
  require(block > 0, "the block size ", block, " is not positive");
  require_dtype(scales, {DType::kF32}, "the scales");
  const std::int64_t blocks = (count / block) + (count % block != 0 ? 1 : 0);
  require(scales.sizes().size() == 1 && scales.sizes()[0] >= blocks, count, " values in blocks of ",
          block, " need ", blocks, " scales, not ", scales);
  return Codebook::of(QuantFormat(format));
}

struct Quantize {
  static Layouts shape(const Arguments& call, DType /*dtype*/) {
    require(call.sizes(0).size() == 1, call.tensor(0), " is not flat");
    const std::int64_t count = call.sizes(0)[0];
    return {contiguous_layout(DType::kU8, {checked_codebook(call, 2, count).packed_bytes(count)})};
  }
  static constexpr OpInfo info{
      "quantize", "data x, tensor scales, int format, int block", kFloats, shape,
      "The nearest codes to x[i] / scales[i / block], packed into bytes from the low bits up."};
};

struct Dequantize {
  static Layouts shape(const Arguments& call, DType dtype) {
    const Layout view(DType::kU8, call.integers(4), call.integers(5));
    require(call.integer(6) >= 0, "the offset ", call.integer(6), " is negative");
    const std::int64_t count =
        view.extent_bytes() == 0 ? 0 : checked_add(call.integer(6), view.extent_bytes());
    const std::int64_t bytes = checked_codebook(call, 2, count).packed_bytes(count);
    require_dtype(call.tensor(0), {DType::kU8}, "the packed codes");
    require(call.sizes(0).size() == 1 && call.sizes(0)[0] >= bytes, count, " codes take ", bytes,
            " bytes, not ", call.tensor(0));
    return {contiguous_layout(dtype, view.sizes())};
  }
  static constexpr OpInfo info{"dequantize",
                               "tensor packed, tensor scales, int format, int block, int[] shape, "
                               "int[] strides, int offset, dtype dtype",
                               kFloats, shape,
                               "A strided view of the codes, each times its scale."};
};

inline constexpr OpList<Full, Arange, Rand, Randn, Randint, Cast, Assign, Quantize, Dequantize>
    kCreationOps;

}  // namespace teletensor::ops
