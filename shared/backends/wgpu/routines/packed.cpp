// These routines take quantized, NF4 and AWQ tensors. A product reads a packed weight where it
// lies.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

// One scale for a whole tensor may come with any large block.
Dispatch& with_scales(Dispatch& dispatch, const Array& scales, Index block) {
  return dispatch.read("scales", scales)
      .integer("scales_step", scales.step())
      .integer("block", std::min(block, kMostElements));
}

// The dispatch's elements are codes, or made from them.
Dispatch& with_codebook(const Plan& plan, Dispatch& dispatch) {
  const Codebook book = Codebook::of(QuantFormat(plan.arguments().integer(2)));
  const int exponent_bits = book.format == QuantFormat::kE4M3   ? 4
                            : book.format == QuantFormat::kE5M2 ? 5
                            : book.format == QuantFormat::kE2M1 ? 2
                                                                : 0;
  return with_scales(dispatch, plan.input(1), plan.arguments().integer(3))
      .choose("CODE_BITS", book.bits)
      .choose("EXPONENT_BITS", exponent_bits)
      .choose("MANTISSA_BITS", book.bits - exponent_bits - 1)
      .integer("lowest", Index(book.lowest))
      .integer("highest", book.encode(book.highest));
}

// These two take their op's arguments from `first` on.

void bind_nf4(const Plan& plan, std::size_t first, Index count, Dispatch& dispatch) {
  const Index offset = plan.arguments().integer(first + 3);
  std::string levels;
  for (const float level : ops::kNf4Levels)
    levels += concat(std::showpoint, std::setprecision(9), level, ", ");
  with_scales(dispatch, plan.input(first + 1), plan.arguments().integer(first + 2))
      .read("codes", plan.input(first))
      .integer("codes_step", plan.input(first).step())
      .integer("first", offset)
      .integer("end", offset + count)
      .choose("NF4_LEVELS", levels);
}

void bind_awq(const Plan& plan, std::size_t first, Dispatch& dispatch) {
  std::size_t slot = first;
  for (const std::string name : {"codes", "zeros", "scales"}) {
    const Array array = plan.input(slot++);
    dispatch.read(name, array)
        .integer(name + "_row", array.strides[0])
        .integer(name + "_step", array.strides[1]);
  }
  const Index groups = std::max<Index>(plan.input(first + 1).sizes[0], 1);
  dispatch.integer("group_size", plan.input(first).sizes[0] / groups);
}

}  // namespace

void plan_op(ops::Quantize /*op*/, Plan& plan) {
  const Array x = plan.input(0);
  with_codebook(plan, generate(plan, plan.output(), x.dtype, "quantize_element"))
      .read("x", x)
      .integer("x_step", x.step())
      .integer("values", x.count())
      .for_each(plan.output().count());
}

void plan_op(ops::Dequantize /*op*/, Plan& plan) {
  const Array y = plan.output();
  const Shape& strides = plan.arguments().integers(5);
  const Index first = plan.arguments().integer(6);
  with_codebook(plan, generate(plan, y, y.dtype, "dequantize_element"))
      .read("codes", plan.input(0))
      .integer("codes_step", plan.input(0).step())
      .integer("first", first)
      .integer("end", first + Index(Layout(DType::kU8, y.sizes, strides).extent_bytes()))
      .walk("places", walk_of(y.sizes, {strides}))
      .for_each(y.count());
}

void plan_op(ops::Nf4Unpack /*op*/, Plan& plan) {
  const Array y = plan.output();
  Dispatch& dispatch = generate(plan, y, y.dtype, "nf4_element");
  bind_nf4(plan, 0, y.count(), dispatch);
  dispatch.for_each(y.count());
}

void plan_op(ops::Nf4Linear /*op*/, Plan& plan) {
  Product product = product_of(plan.input(0), plan.output());
  product.is_right_along_depth = true;
  product.bind_right = [&](Dispatch& dispatch, bool /*is_unrolled*/) {
    bind_nf4(plan, 1, product.columns * product.depth, dispatch.choose("RIGHT", "nf4_right"));
  };
  multiply(plan, product);
}

void plan_op(ops::AwqUnpack /*op*/, Plan& plan) {
  const Array y = plan.output();
  Dispatch& dispatch = generate(plan, y, y.dtype, "awq_element");
  bind_awq(plan, 0, dispatch);
  dispatch.integer("outputs", y.sizes[1]).for_each(y.count());
}

void plan_op(ops::AwqLinear /*op*/, Plan& plan) {
  Product product = product_of(plan.input(0), plan.output());
  product.bind_right = [&](Dispatch& dispatch, bool /*is_unrolled*/) {
    bind_awq(plan, 1, dispatch.choose("RIGHT", "awq_right"));
  };
  multiply(plan, product);
}

}  // namespace teletensor::wgpu
