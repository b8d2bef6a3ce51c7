// Quantization here is symmetric: each value is a small code times the scale of its block.
//
// A quantized tensor can be viewed in every way that a float one can, moved, cloned, printed, read
// back and multiplied with `matmul` or `linear`. For anything else, dequantize it. Gradients are
// floats, and pass straight through both conversions.
#pragma once

#include "teletensor/tensor.h"

namespace teletensor {

struct QuantScheme {
  QuantFormat format = QuantFormat::kInt8;
  // How many consecutive elements, in row-major order, share a scale. With 0 they all do.
  std::int64_t block_size = 0;

  bool operator==(const QuantScheme&) const = default;
};

// A block's scale is its largest magnitude over half the span of the codes: 127.5 for int8, 127
// for its restricted range, 448 for E4M3.
TELETENSOR_API Tensor quantize(const Tensor& x, const QuantScheme& scheme);
TELETENSOR_API Tensor dequantize(const Tensor& x);

// What a quantized tensor is stored as.
struct QuantizedParts {
  Tensor packed;  // uint8: the codes in row-major order, from each byte's low bits up.
  Tensor scales;  // float32, one for each block.
  QuantScheme scheme;
};

// For a view that cuts across blocks, the block size is the largest that keeps every value exact.
TELETENSOR_API QuantizedParts quantized_parts(const Tensor& x);
TELETENSOR_API Tensor from_quantized_parts(const QuantizedParts& parts, const Shape& shape,
                                           DType dtype = DType::kF32);

}  // namespace teletensor
