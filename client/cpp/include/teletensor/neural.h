// These are matrix products, the layers of neural networks as functions, and the Fourier transform.
#pragma once

#include "teletensor/creation.h"
#include "teletensor/reductions.h"

namespace teletensor {

// As NumPy's: batches broadcast, and a vector is a row on the left or a column on the right. Either
// side may be quantized.
TELETENSOR_API Tensor matmul(const Tensor& a, const Tensor& b);
// x times the transpose of a weight of [outputs, inputs], plus the bias.
TELETENSOR_API Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

TELETENSOR_API Tensor softmax(const Tensor& x, std::int64_t axis = -1);
TELETENSOR_API Tensor log_softmax(const Tensor& x, std::int64_t axis = -1);

// Over the last axis.
TELETENSOR_API Tensor layer_norm(const Tensor& x, const Tensor& weight = {},
                                 const Tensor& bias = {}, double epsilon = 1e-5);
TELETENSOR_API Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double epsilon = 1e-6);

struct AttentionOptions {
  // Broadcasts to [..., queries, keys]. Bool says which keys a query sees; floats add to the
  // scores.
  Tensor mask;
  // Query i sees keys 0 to i, as in PyTorch. It combines with the mask.
  bool causal = false;
  // By default 1 / sqrt(depth).
  std::optional<double> scale;
};

// Of [..., queries, depth], [..., keys, depth] and [..., keys, width], whose batches broadcast.
TELETENSOR_API Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                const AttentionOptions& options = {});

TELETENSOR_API Tensor dropout(const Tensor& x, double probability,
                              Generator& generator = Generator::global());

// The ops below take images: [batch, channels] and one to three spatial axes. A list in their
// options has a value for each spatial axis, or one for all.

struct ConvOptions {
  Shape stride = {1};
  Shape padding = {0};
  Shape dilation = {1};
  std::int64_t groups = 1;
  // For conv_transpose: extra size at the end of each axis, less than the stride.
  Shape output_padding = {0};
};

// The weight is [outputs, inputs / groups, kernel...].
TELETENSOR_API Tensor conv(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                           const ConvOptions& options = {});
// The weight is [inputs, outputs / groups, kernel...].
TELETENSOR_API Tensor conv_transpose(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                     const ConvOptions& options = {});

struct PoolOptions {
  Shape stride;  // By default the kernel.
  Shape padding = {0};
  bool ceil_mode = false;
  Shape dilation = {1};       // For max_pool.
  bool count_padding = true;  // For avg_pool.
};

// The indices are into each flattened channel.
TELETENSOR_API ValuesAndIndices max_pool_with_indices(const Tensor& x, const Shape& kernel,
                                                      const PoolOptions& options = {});
inline Tensor max_pool(const Tensor& x, const Shape& kernel, const PoolOptions& options = {}) {
  return max_pool_with_indices(x, kernel, options).values;
}
TELETENSOR_API Tensor avg_pool(const Tensor& x, const Shape& kernel,
                               const PoolOptions& options = {});
TELETENSOR_API Tensor adaptive_max_pool(const Tensor& x, const Shape& size);
TELETENSOR_API Tensor adaptive_avg_pool(const Tensor& x, const Shape& size);

// Cubic is for two spatial axes.
enum class Interpolation : std::uint8_t { kNearest, kLinear, kCubic };

TELETENSOR_API Tensor interpolate(const Tensor& x, const Shape& size,
                                  Interpolation mode = Interpolation::kNearest,
                                  bool align_corners = false);

struct Spectrum {
  Tensor real;
  Tensor imaginary;
};

// The first n / 2 + 1 frequencies of a real signal, which is first cut or padded to length n.
TELETENSOR_API Spectrum rfft(const Tensor& x, std::int64_t axis = -1,
                             std::optional<std::int64_t> n = {});
// The inverse. By default n is the even length that has that many frequencies.
TELETENSOR_API Tensor irfft(const Spectrum& spectrum, std::int64_t axis = -1,
                            std::optional<std::int64_t> n = {});

}  // namespace teletensor
