// Making, checking, cutting and joining packed tensors.

#include "client/cpp/ops/checks.h"
#include "shared/ops/core/packed.h"
#include "teletensor/packed.h"

namespace teletensor {

using namespace detail;

namespace {

constexpr std::string_view kOp = "PackedTensor";

void require_part(std::string_view name, const Tensor& part, DType dtype, const Shape& shape,
                  const PackedLayout& layout) {
  require(part.defined(), kOp, "it has no ", name);
  require(part.dtype() == dtype && part.shape() == shape && !part.is_quantized(), kOp,
          "a weight of ", Listed{layout.shape}, " with ", layout.block_size,
          " values to a scale needs ", name, " of ", dtype, Listed{shape}, ", not ",
          Described{part});
}

void check_nf4_block(std::int64_t block_size) {
  require(block_size > 0 && block_size % 2 == 0, kOp, "the NF4 block size ", block_size,
          " is not positive and even");
}

void check_nf4(const PackedLayout& layout, const PackedParts& parts) {
  check_nf4_block(layout.block_size);
  require(layout.offset >= 0 && layout.offset < layout.block_size, kOp, "the offset ",
          layout.offset, " is not within a block of ", layout.block_size,
          "; start the parts at its own block");
  require(!parts.zeros.defined(), kOp, "NF4 has no zeros");
  const std::int64_t end = checked_add(layout.offset, count_elements(layout.shape));
  require_part("codes", parts.codes, DType::kU8, {divide_up(end, 2)}, layout);
  require_part("absmax", parts.scales, DType::kF32, {divide_up(end, layout.block_size)}, layout);
}

void check_awq(const PackedLayout& layout, const PackedParts& parts) {
  const std::int64_t inputs = layout.shape.back();
  const std::int64_t outputs = layout.shape[layout.shape.size() - 2];
  require(layout.block_size > 0 && inputs % layout.block_size == 0, kOp, "the group size ",
          layout.block_size, " doesn't divide the weight's ", inputs, " inputs");
  require(outputs % 8 == 0, kOp, "AWQ packs 8 outputs to a word, so it can't have ", outputs);
  require(layout.offset == 0, kOp, "AWQ has no offset");
  const auto shape = [&](std::int64_t rows, std::int64_t columns) {
    return layout.shape.size() == 2 ? Shape{rows, columns} : Shape{layout.shape[0], rows, columns};
  };
  const std::int64_t groups = inputs / layout.block_size;
  require_part("qweight", parts.codes, DType::kI32, shape(inputs, outputs / 8), layout);
  require_part("qzeros", parts.zeros, DType::kI32, shape(groups, outputs / 8), layout);
  require_part("scales", parts.scales, layout.dtype, shape(groups, outputs), layout);
}

template <class Change>
PackedParts changed(const PackedParts& parts, const Change& change) {
  return {change(parts.codes), change(parts.scales),
          parts.zeros.defined() ? change(parts.zeros) : Tensor()};
}

}  // namespace

PackedTensor::PackedTensor(PackedLayout layout, const PackedParts& parts)
    : layout_(std::move(layout)) {
  require(shape().size() == 2 || shape().size() == 3, kOp, "the shape ", Listed{shape()},
          " is neither a matrix nor a stack of them");
  naming(kOp, [&] { return count_elements(shape()); });
  require(ops::kPackedFloats.contains(dtype()), kOp,
          "it dequantizes to float16, bfloat16 or float32, not ", dtype());
  (layout_.format == PackedFormat::kNf4 ? check_nf4 : check_awq)(layout_, parts);
  parts_ = changed(parts, [&](const Tensor& part) {
    require(part.device() == parts.codes.device(), kOp,
            "its parts are on different devices; move one with to_device");
    return part.detach();
  });
}

PackedTensor PackedTensor::awq(const Tensor& qweight, const Tensor& qzeros, const Tensor& scales) {
  require(qweight.rank() >= 2 && scales.rank() == qweight.rank(), kOp, "qweight ",
          Described{qweight}, " and scales ", Described{scales}, " are not matrices");
  require(scales.size(-1) == 8 * qweight.size(-1), kOp, "qweight ", Described{qweight},
          " and scales ", Described{scales},
          " are not [K, N / 8] and [K / G, N]; only 4-bit AWQ in the GEMM layout is supported");
  const std::int64_t inputs = qweight.size(-2);
  const std::int64_t groups = scales.size(-2);
  require(groups > 0 && inputs % groups == 0, kOp, "the weight's ", inputs,
          " inputs don't divide into the ", groups, " groups of its scales");
  Shape shape = with_axis(scales.shape(), scales.rank() - 2, scales.size(-1));
  shape.back() = inputs;
  return {{PackedFormat::kAwq, shape, scales.dtype(), inputs / groups}, {qweight, scales, qzeros}};
}

PackedTensor PackedTensor::quantize_nf4(const Tensor& weight, std::int64_t block_size) {
  require_floats("quantize_nf4", weight);
  check_nf4_block(block_size);
  const std::int64_t count = weight.numel();
  const std::int64_t blocks = divide_up(count, block_size);
  Tensor values = weight.detach().flatten().astype(DType::kF32);
  if (count % block_size != 0) values = pad(values, {{0, block_size - (count % block_size)}});
  values = values.reshape({blocks, block_size});
  const Tensor absmax = max(abs(values), 1, true);
  // Rounded as bitsandbytes does it. A block of zeros gets the code of 0.
  values = (values * (1 / maximum(absmax, std::numeric_limits<float>::min()))).flatten();
  Tensor codes = zeros(values.shape(), values.device(), DType::kU8);
  for (std::size_t i = 1; i < ops::kNf4Levels.size(); ++i)
    codes = codes + (values > (ops::kNf4Levels[i - 1] + ops::kNf4Levels[i]) / 2);
  const std::int64_t end = count + (count % 2);
  return {{PackedFormat::kNf4, weight.shape(), weight.dtype(), block_size},
          {(codes[Slice(0, end, 2)] * 16) + codes[Slice(1, end, 2)], absmax.flatten()}};
}

PackedTensor PackedTensor::stack(const std::vector<PackedTensor>& matrices) {
  constexpr std::string_view kStack = "PackedTensor::stack";
  require(!matrices.empty(), kStack, "it needs a matrix; narrow a stack to get an empty one");
  PackedLayout layout = matrices.front().layout();
  const bool flat = layout.format == PackedFormat::kNf4;
  require(layout.shape.size() == 2, kStack, Listed{layout.shape}, " is a stack already");
  require(!flat || (layout.offset == 0 && count_elements(layout.shape) % layout.block_size == 0),
          kStack, "blocks of ", layout.block_size, " don't divide a matrix of ",
          Listed{layout.shape}, "; stack the floats, and quantize those");
  const auto joined = [&](Tensor PackedParts::* part) {
    Tensors all;
    for (const PackedTensor& matrix : matrices) {
      require(matrix.layout() == layout, kStack, "matrix ", all.size(),
              " differs from the first in its format, shape, dtype or block size");
      all.push_back(matrix.parts().*part);
    }
    return flat ? concatenate(all) : teletensor::stack(all);
  };
  const PackedParts parts{joined(&PackedParts::codes), joined(&PackedParts::scales),
                          flat ? Tensor() : joined(&PackedParts::zeros)};
  layout.shape.insert(layout.shape.begin(), std::ssize(matrices));
  return {layout, parts};
}

PackedTensor PackedTensor::narrow(std::int64_t first, std::int64_t count) const {
  if (first < 0 || count < 0 || count > shape()[0] - first) {
    throw Error(ErrorKind::kIndex, "PackedTensor: ", Listed{shape()}, " has no ", count,
                " items from ", first, " on");
  }
  PackedLayout part = layout_;
  part.shape[0] = count;
  if (part.format == PackedFormat::kNf4) {
    const std::int64_t size = count_elements(part.shape);
    const std::int64_t begin =
        size == 0 ? 0 : layout_.offset + (first * count_elements(Sizes(shape()).subspan(1)));
    const std::int64_t block = part.block_size;
    part.offset = begin % block;
    return {part,
            {parts_.codes[Slice((begin - part.offset) / 2, divide_up(begin + size, 2))],
             parts_.scales[Slice(begin / block, divide_up(begin + size, block))]}};
  }
  if (shape().size() == 3)
    return {part, changed(parts_, [&](const Tensor& x) { return x[Slice(first, first + count)]; })};
  require(first % 8 == 0 && count % 8 == 0, kOp,
          "AWQ packs 8 outputs to a word, so it can be cut only at multiples of 8");
  const Slice words(first / 8, (first + count) / 8);
  return {part,
          {parts_.codes.slice(1, words), parts_.scales.slice(1, {first, first + count}),
           parts_.zeros.slice(1, words)}};
}

PackedTensor PackedTensor::operator[](std::int64_t matrix) const {
  require(shape().size() == 3, kOp, Listed{shape()}, " is not a stack of matrices");
  PackedTensor one = narrow(matrix < 0 ? matrix + shape()[0] : matrix, 1);
  one.layout_.shape.erase(one.layout_.shape.begin());
  if (layout_.format == PackedFormat::kAwq)
    one.parts_ = changed(one.parts_, [](const Tensor& part) { return part[0]; });
  return one;
}

PackedTensor PackedTensor::to_device(const Device& device) const {
  return {layout_, changed(parts_, [&](const Tensor& part) { return part.to_device(device); })};
}

PackedTensor PackedTensor::astype(DType dtype) const {
  PackedLayout layout = layout_;
  PackedParts parts = parts_;
  layout.dtype = dtype;
  if (layout.format == PackedFormat::kAwq) parts.scales = parts.scales.astype(dtype);
  return {layout, parts};
}

}  // namespace teletensor
