// A packed tensor holds frozen 4-bit weights, in the formats that AWQ and bitsandbytes checkpoints
// have.
//
//   TensorsByName file = load_safetensors("model.safetensors", device);
//   PackedTensor weight = PackedTensor::load(file, "model.layers.0.mlp.up_proj");
//   Tensor y = linear(x, weight);
#pragma once

#include "teletensor/safetensors.h"

namespace teletensor {

enum class PackedFormat : std::uint8_t { kAwq, kNf4 };

struct PackedLayout {
  PackedFormat format = PackedFormat::kNf4;
  // [outputs, inputs] in both formats, or [matrices, outputs, inputs] for a stack.
  Shape shape;
  // What it dequantizes to: float16, bfloat16 or float32.
  DType dtype = DType::kF32;
  // How many values share a scale: AWQ's group of inputs, or NF4's block of the flattened tensor.
  std::int64_t block_size = 64;
  // For an NF4 window, how many values of its first block come before it.
  std::int64_t offset = 0;

  bool operator==(const PackedLayout&) const = default;
};

// For K inputs, N outputs and groups of G. A stack's AWQ parts have its axis in front.
//
//            NF4                                     AWQ
//   codes    uint8, flat, the high nibble first      `qweight`: int32 [K, N / 8]
//   scales   `absmax`: float32, one for each block   [K / G, N], in the weight's dtype
//   zeros    undefined                               `qzeros`: int32 [K / G, N / 8]
struct PackedParts {
  Tensor codes, scales, zeros;
};

// A handle, like a Tensor. It has no gradient, but gradients flow through `linear` to its input.
class TELETENSOR_API PackedTensor {
 public:
  PackedTensor(PackedLayout layout, const PackedParts& parts);

  // The layout follows from the parts.
  static PackedTensor awq(const Tensor& qweight, const Tensor& qzeros, const Tensor& scales);
  // The codes and maxima that bitsandbytes gives for those values.
  static PackedTensor quantize_nf4(const Tensor& weight, std::int64_t block_size = 64);
  // The weight of that layer, in either format. NF4 maxima that are themselves quantized become
  // float32.
  static PackedTensor load(const TensorsByName& checkpoint, const std::string& layer);
  // Matrices of one layout. An NF4 one must be a whole number of blocks.
  static PackedTensor stack(const std::vector<PackedTensor>& matrices);

  const PackedLayout& layout() const { return layout_; }
  const PackedParts& parts() const { return parts_; }
  const Shape& shape() const { return layout_.shape; }
  DType dtype() const { return layout_.dtype; }
  Device device() const { return parts_.codes.device(); }

  // Views along the first axis, with every value exact. Of NF4 that is a window, which keeps whole
  // blocks. An AWQ matrix can be cut only at multiples of 8.
  PackedTensor narrow(std::int64_t first, std::int64_t count) const;
  // One matrix of a stack.
  PackedTensor operator[](std::int64_t matrix) const;

  PackedTensor to_device(const Device& device) const;
  // The same codes, to dequantize to another dtype. AWQ's scales are converted.
  PackedTensor astype(DType dtype) const;

 private:
  PackedLayout layout_;
  PackedParts parts_;
};

TELETENSOR_API Tensor dequantize(const PackedTensor& weight);

// In x's dtype. Up to 8 rows meet the codes directly. For more, and in the backward pass, a large
// weight is dequantized an eighth at a time.
TELETENSOR_API Tensor linear(const Tensor& x, const PackedTensor& weight, const Tensor& bias = {});

}  // namespace teletensor
