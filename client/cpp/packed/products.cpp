#include "client/cpp/packed/products.h"

#include "client/cpp/ops/checks.h"
#include "shared/ops/core/packed.h"

namespace teletensor {

using namespace detail;

namespace {

// With more rows, unpacking once and calling the backend's own matmul is faster.
constexpr std::int64_t kMaxDirectRows = 8;

Tensor unpack(const PackedTensor& weight, DType dtype) {
  const auto& [codes, scales, zeros] = weight.parts();
  const PackedLayout& layout = weight.layout();
  if (layout.format == PackedFormat::kNf4)
    return run("nf4_unpack",
               {codes, scales, layout.block_size, layout.offset, layout.shape, dtype});
  Shape stored = layout.shape;
  std::swap(stored.back(), stored[stored.size() - 2]);
  return run("awq_unpack",
             {codes.flatten(0, -2), zeros.flatten(0, -2), scales.flatten(0, -2), dtype})
      .reshape(stored)
      .transpose();
}

// Calls `use` with some of the weight's outputs at a time, and their values.
template <class Use>
void each_tile(const PackedTensor& weight, DType dtype, const Use& use) {
  const std::int64_t outputs = weight.shape()[0];
  const std::int64_t tile = ops::outputs_per_tile(outputs, weight.shape()[1]);
  for (std::int64_t first = 0; first < outputs; first += tile) {
    const std::int64_t count = std::min(tile, outputs - first);
    use(Slice(first, first + count), unpack(weight.narrow(first, count), dtype));
  }
}

}  // namespace

Tensor detail::packed_forward(const Tensor& x, const PackedTensor& weight) {
  const auto& [codes, scales, zeros] = weight.parts();
  const PackedLayout& layout = weight.layout();
  if (x.size(0) > kMaxDirectRows && layout.shape[0] > 0) {
    Tensors columns;
    each_tile(weight, x.dtype(), [&](Slice, const Tensor& values) {
      columns.push_back(matmul(x, values.transpose()));
    });
    return concatenate(columns, 1);
  }
  return layout.format == PackedFormat::kNf4
             ? run("nf4_linear",
                   {x, codes, scales, layout.block_size, layout.offset, layout.shape[0]})
             : run("awq_linear", {x, codes, zeros, scales});
}

Tensor detail::packed_backward(const Tensor& gradient, const PackedTensor& weight) {
  Tensor total;
  each_tile(weight, gradient.dtype(), [&](Slice outputs, const Tensor& values) {
    const Tensor part = widened(matmul(gradient.slice(1, outputs), values));
    total = total.defined() ? total + part : part;
  });
  return total.defined()
             ? total.astype(gradient.dtype())
             : zeros({gradient.size(0), weight.shape()[1]}, gradient.device(), gradient.dtype());
}

Tensor detail::record_packed(std::string_view op, const Tensor& x, const PackedTensor& weight,
                             PackedProduct forward, PackedProduct backward) {
  const auto weight_in = [layout = weight.layout()](const Tensors& in) {
    return PackedTensor(layout, {in[1], in[2], in[3]});
  };
  const auto& [codes, scales, zeros] = weight.parts();
  return record(
      op, Cost::kCostly, ops::kInputs & ~ops::kFirst, {x, codes, scales, zeros},
      [weight_in, forward = std::move(forward)](const Tensors& in) {
        return forward(in[0], weight_in(in));
      },
      [weight_in, backward = std::move(backward)](const Saved& s) {
        return Tensors{backward(s.grad, weight_in(s.inputs))};
      });
}

Tensor dequantize(const PackedTensor& weight) { return unpack(weight, weight.dtype()); }

Tensor linear(const Tensor& x, const PackedTensor& weight, const Tensor& bias) {
  const Shape& shape = weight.shape();
  if (!ops::kPackedFloats.contains(x.dtype()) || x.is_quantized()) {
    throw Error(ErrorKind::kType,
                "linear: a packed weight takes float16, bfloat16 or float32, not ", describe(x),
                "; convert it with astype");
  }
  require(shape.size() == 2 && x.rank() > 0 && x.size(-1) == shape[1], "linear", "the input ",
          Described{x}, " doesn't fit the packed weight ", Listed{shape},
          ", which is [outputs, inputs]");
  require(!bias.defined() || bias.shape() == Shape{shape[0]}, "linear", "the bias ",
          Described{bias}, " doesn't fit the packed weight ", Listed{shape});
  require(x.device() == weight.device(), "linear", "the input is on ", x.device(),
          ", but the weight is on ", weight.device(), "; move one with to_device");
  const Tensor rows = x.rank() == 1 ? x.unsqueeze(0) : x.flatten(0, -2);
  const Tensor product = record_packed("linear", rows, weight, packed_forward, packed_backward)
                             .reshape(with_axis(x.shape(), x.rank() - 1, shape[0]));
  return bias.defined() ? product + bias.astype(x.dtype()) : product;
}

}  // namespace teletensor
