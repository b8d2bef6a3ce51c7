// These ops are the matrix products, normalisations, attention and the Fourier transform.
#pragma once

#include <algorithm>

#include "shared/ops/core/reductions.h"

namespace teletensor::ops {

// The axes before a tensor's last two.
inline Sizes batch_of(Sizes sizes) { return sizes.first(sizes.size() - 2); }

inline void require_one_batch(const Layout& a, const Layout& b) {
  require(a.sizes().size() >= 2 && b.sizes().size() >= 2 &&
              std::ranges::equal(batch_of(a.sizes()), batch_of(b.sizes())),
          a, " and ", b, " are not equal batches of matrices");
}

struct Matmul {
  static Layouts shape(const Arguments& call, DType dtype) {
    const Shape& a = call.sizes(0);
    const Shape& b = call.sizes(1);
    require_one_batch(call.tensor(0), call.tensor(1));
    require(a.back() == b[b.size() - 2], "inner sizes differ: ", Listed{a}, " x ", Listed{b});
    return {contiguous_layout(dtype, with_axis(a, a.size() - 1, b.back()))};
  }
  static constexpr OpInfo info{"matmul", "data a, data b", kNumbers, shape,
                               "[..., M, K] times [..., K, N]."};
};

struct Softmax {
  static constexpr OpInfo info{"softmax", kAlongAxis, kFloats, same_along_axis,
                               "exp(x) / sum(exp(x))."};
};

struct LogSoftmax {
  static constexpr OpInfo info{"log_softmax", kAlongAxis, kFloats, same_along_axis,
                               "x - log(sum(exp(x)))."};
};

inline Layouts normalized(const Arguments& call, DType dtype) {
  const Shape& sizes = call.sizes(0);
  require(!sizes.empty(), call.tensor(0), " has no axis to normalize");
  for (std::size_t i = 2; i < call.count(); ++i) {
    if (!call.is_tensor(i)) continue;
    require(call.sizes(i) == Shape{sizes.back()}, "the ", i == 2 ? "weight " : "bias ",
            call.tensor(i), " doesn't match the last axis of ", call.tensor(0));
  }
  return {contiguous_layout(dtype, sizes)};
}

struct LayerNorm {
  static constexpr OpInfo info{
      "layer_norm", "data x, number epsilon, data? weight, data? bias", kFloats, normalized,
      "(x - mean) / sqrt(variance + epsilon) * weight + bias, on the last axis."};
};

struct RmsNorm {
  static constexpr OpInfo info{"rms_norm", "data x, number epsilon, data? weight", kFloats,
                               normalized,
                               "x / sqrt(mean(x * x) + epsilon) * weight, on the last axis."};
};

struct Attention {
  static Layouts shape(const Arguments& call, DType dtype) {
    require_one_batch(call.tensor(0), call.tensor(1));
    require_one_batch(call.tensor(0), call.tensor(2));
    const Shape& queries = call.sizes(0);
    const std::size_t last = queries.size() - 1;
    require(call.sizes(1)[last] == queries[last], "the queries ", call.tensor(0), " and the keys ",
            call.tensor(1), " differ in their last axis");
    require(call.sizes(1)[last - 1] == call.sizes(2)[last - 1], "the keys ", call.tensor(1),
            " and the values ", call.tensor(2), " differ in length");
    if (call.is_tensor(3)) {
      require_dtype(call.tensor(3), {DType::kBool, dtype}, "the mask");
      require(call.sizes(3) == with_axis(queries, last, call.sizes(1)[last - 1]), "the mask ",
              call.tensor(3), " needs an element for each query and key");
    }
    return {contiguous_layout(dtype, with_axis(queries, last, call.sizes(2)[last]))};
  }
  static constexpr OpInfo info{
      "attention", "data queries, data keys, data values, tensor? mask, bool causal, number scale",
      kFloats, shape,
      "softmax(scale * queries * keys' + mask) * values. A query that may see no key gives zeros."};
};

struct Fft {
  static Layouts shape(const Arguments& call, DType dtype) {
    require(call.sizes(0).size() >= 2 && call.sizes(0).back() == 2, call.tensor(0),
            " is not a run of (real, imaginary) pairs");
    return {contiguous_layout(dtype, call.sizes(0))};
  }
  static constexpr OpInfo info{
      "fft",
      "data x, bool inverse",
      {DType::kF32, DType::kF64},
      shape,
      "The discrete Fourier transform of [..., N, 2] complex pairs, unscaled in both directions."};
};

inline constexpr OpList<Matmul, Softmax, LogSoftmax, LayerNorm, RmsNorm, Attention, Fft> kNeuralOps;

}  // namespace teletensor::ops
