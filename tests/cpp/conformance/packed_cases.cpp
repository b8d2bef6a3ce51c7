// NF4 and AWQ. The reference packs codes that it has drawn, and keeps the values that they stand
// for.

#include "shared/ops/core/packed.h"
#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

struct Weight {
  PackedTensor on(const Device& device) const {
    return {layout,
            {from_aten(codes, device), from_aten(scales, device),
             zeros.defined() ? from_aten(zeros, device) : Tensor()}};
  }

  PackedLayout layout;
  at::Tensor codes, scales, zeros;
  at::Tensor values;  // float32, as [outputs, inputs].
};

at::Tensor draw_codes(Draw& draw, const Shape& shape) {
  at::Tensor codes = at::empty(shape, at::kLong);
  std::generate_n(codes.data_ptr<std::int64_t>(), codes.numel(),
                  [&] { return draw.between(0, 15); });
  return codes;
}

// Half of them suit the cpu backend's vector loops.
Weight draw_nf4(Draw& draw) {
  const bool regular = draw.flag();
  const std::int64_t block = regular ? 32 << draw.between(0, 2) : 2 * draw.between(1, 40);
  const std::int64_t offset =
      regular ? 32 * draw.between(0, (block / 32) - 1) : draw.between(0, block - 1);
  const Shape shape = {draw.batch() * draw.size(), regular ? 32 * draw.size() : draw.size()};
  const std::int64_t end = offset + (shape[0] * shape[1]);
  const at::Tensor codes = draw_codes(draw, {(end + 1) / 2, 2});
  const at::Tensor absmax = (draw_codes(draw, {(end + block - 1) / block}) + 1) / 7;
  const at::Tensor levels =
      at::tensor(at::ArrayRef<float>(ops::kNf4Levels)).index({codes.flatten()});
  const at::Tensor values =
      levels.slice(0, offset, end) * absmax.repeat_interleave(block).slice(0, offset, end);
  return {{PackedFormat::kNf4, shape, DType::kF32, block, offset},
          ((codes.select(1, 0) * 16) + codes.select(1, 1)).to(at::kByte),
          absmax,
          {},
          values.view(shape)};
}

at::Tensor awq_words(const at::Tensor& codes) {
  const at::Tensor by_nibble = codes.view({codes.size(0), codes.size(1) / 8, 8})
                                   .index_select(2, at::tensor({0, 2, 4, 6, 1, 3, 5, 7}));
  return by_nibble.bitwise_left_shift(at::arange(0, 32, 4)).sum(2).to(at::kInt);
}

Weight draw_awq(Draw& draw) {
  const std::int64_t group = draw.size();
  const std::int64_t groups = draw.between(1, 3);
  const std::int64_t outputs = 8 * draw.batch() * draw.size();
  const at::Tensor codes = draw_codes(draw, {groups * group, outputs});
  const at::Tensor zeros = draw_codes(draw, {groups, outputs});
  const bool half = draw.flag();
  const at::Tensor scales =
      ((draw_codes(draw, {groups, outputs}) + 1) / 70).to(half ? at::kHalf : at::kFloat);
  const at::Tensor values = (codes - zeros.repeat_interleave(group, 0)) *
                            scales.to(at::kFloat).repeat_interleave(group, 0);
  return {{PackedFormat::kAwq, {outputs, groups * group}, half ? DType::kF16 : DType::kF32, group},
          awq_words(codes),
          scales,
          awq_words(zeros),
          values.t()};
}

void add_cases(std::vector<Case>& cases, const std::string& format, Weight (*draw_weight)(Draw&)) {
  cases.push_back(
      {format + "_linear", ops::kPackedFloats, kCoarse, [=](Draw& draw) {
         const Weight weight = draw_weight(draw);
         // On both sides of the most rows that are multiplied directly.
         const Shape x = {draw.flag() ? 1 : 3, draw.between(1, 6), weight.values.size(1)};
         return Sample{{draw.values(x), draw.values({weight.values.size(0)})},
                       [=](Ours in) { return linear(in[0], weight.on(in[0].device()), in[1]); },
                       [=](Theirs in) {
                         return at::matmul(in[0], weight.values.to(at::kDouble).t()) + in[1];
                       }};
       }});
  cases.push_back(
      {format + "_dequantize", {DType::kF32}, 0, [=](Draw& draw) {
         const Weight weight = draw_weight(draw);
         return Sample{
             {draw.values({})},
             [=](Ours in) { return dequantize(weight.on(in[0].device()).astype(DType::kF32)); },
             [=](Theirs) { return weight.values; }};
       }});
}

}  // namespace

void add_packed_cases(std::vector<Case>& cases) {
  add_cases(cases, "nf4", draw_nf4);
  add_cases(cases, "awq", draw_awq);
}

}  // namespace teletensor::testing
