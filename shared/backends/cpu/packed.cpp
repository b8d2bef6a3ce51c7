// NF4 and AWQ weights whose codes are consecutive, as checkpoints have them.

#include "shared/kernels/packed.h"

#include <bit>

#include "shared/backends/cpu/packed_simd.h"
#include "shared/backends/cpu/routines.h"

namespace teletensor::cpu {
namespace {

PackedSimd::Nf4Run run_of(const kernels::Nf4Reader& weight, Index first, Index count) {
  return {weight.codes, weight.absmax, weight.block, weight.offset + first, count};
}

void nf4_unpack(const Frame& frame) {
  const PackedSimd& simd = PackedSimd::get();
  const kernels::Nf4Reader weight(frame, 0);
  const Index count = frame.outputs[0].count();
  divide(divide_up(count, kBlock), kBlock, [&](Index begin, Index end) {
    Run y(frame.outputs[0], 1, kBlock);
    for (Index first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const Index length = std::min(kBlock, count - first);
      simd.nf4_unpack(run_of(weight, first, length), y.room(first));
      y.commit(first, length);
    }
  });
}

void nf4_linear(const Frame& frame) {
  const PackedSimd& simd = PackedSimd::get();
  const kernels::Nf4Reader weight(frame, 1);
  const Array& input = frame.array(0);
  const Staged y(frame.outputs[0], DType::kF32, true, Staged::kResult);
  const Index rows = input.sizes[0];
  const Index inputs = input.sizes[1];
  const Index outputs = y->sizes[1];
  const auto x = allocate_array<float>(rows * inputs);
  Run given(input, input.strides[1], inputs);
  for (Index row = 0; row < rows; ++row)
    simd.nf4_arrange(given.read(row * input.strides[0], inputs), &x[row * inputs], inputs);
  divide(outputs, rows * inputs / 4, [&](Index begin, Index end) {
    simd.nf4_multiply(run_of(weight, begin * inputs, inputs), end - begin, {x.get(), inputs}, rows,
                      {static_cast<float*>(y->data) + begin, outputs});
  });
  y.commit();
}

// One thread's view of some of the columns of an AWQ weight.
class AwqColumns {
 public:
  AwqColumns(const Frame& frame, std::size_t first, Index first_word, Index words)
      : weight_(frame, first),
        first_word_(first_word),
        words_(words),
        scales_(frame.array(first + 2), weight_.scale_steps[1], 8 * words) {}

  Index group_size() const { return weight_.group; }

  // It lasts until the next call.
  PackedSimd::AwqGroup group(Index g) {
    const Index stride = weight_.weights.steps[0];
    const Index scale = (g * weight_.scale_steps[0]) + (8 * first_word_ * weight_.scale_steps[1]);
    return {weight_.weights.data + (g * weight_.group * stride) + first_word_,
            stride,
            weight_.group,
            words_,
            weight_.zeros.data + (g * weight_.zeros.steps[0]) + first_word_,
            scales_.read(scale, 8 * words_)};
  }

 private:
  kernels::AwqReader weight_;
  Index first_word_;
  Index words_;
  Run scales_;
};

void awq_unpack(const Frame& frame) {
  const PackedSimd& simd = PackedSimd::get();
  const Array& result = frame.outputs[0];
  const Index outputs = result.sizes[1];
  divide(result.sizes[0], outputs, [&](Index begin, Index end) {
    AwqColumns all(frame, 0, 0, outputs / 8);
    Run y(result, 1, outputs);
    for (Index row = begin; row < end;) {
      const PackedSimd::AwqGroup group = all.group(row / all.group_size());
      for (Index i = row % group.rows; i < group.rows && row < end; ++i, ++row) {
        simd.awq_unpack(group, i, y.room(row * outputs));
        y.commit(row * outputs, outputs);
      }
    }
  });
}

void awq_linear(const Frame& frame) {
  constexpr Index kWords = PackedSimd::kAwqWords;
  const PackedSimd& simd = PackedSimd::get();
  const Staged x(frame.array(0), DType::kF32, frame.array(0).strides[1] == 1, Staged::kInput);
  const Staged y(frame.outputs[0], DType::kF32, true, Staged::kResult);
  const Index rows = y->sizes[0];
  const Index words = y->sizes[1] / 8;
  auto* const sums = static_cast<float*>(y->data);
  std::fill_n(sums, y->count(), 0);
  divide(divide_up(words, kWords), 2 * kWords * x->count(), [&](Index begin, Index end) {
    const Index first = begin * kWords;
    AwqColumns own(frame, 1, first, std::min(end * kWords, words) - first);
    for (Index k = 0; k < x->sizes[1]; k += own.group_size()) {
      simd.awq_add_product(own.group(k / own.group_size()),
                           {static_cast<const float*>(x->data) + k, x->strides[0]}, rows,
                           {sums + (8 * first), 8 * words});
    }
  });
  y.commit();
}

bool is_consecutive(const Array& array) {
  return array.count() > 0 && (array.size_back(1) == 1 || array.stride_back(1) == 1);
}

}  // namespace

Routine packed_routine(const ops::CheckedCall& call, const Frame& shapes) {
  const bool nf4 = is<ops::Nf4Linear>(call) || is<ops::Nf4Unpack>(call);
  const bool multiplies = is<ops::Nf4Linear>(call) || is<ops::AwqLinear>(call);
  if (!nf4 && !multiplies && !is<ops::AwqUnpack>(call)) return {};
  const std::size_t first = multiplies ? 1 : 0;
  if (!is_consecutive(shapes.array(first)) || !is_consecutive(shapes.array(first + 1))) return {};
  if (!nf4) return multiplies ? awq_linear : awq_unpack;
  const Index run = multiplies ? shapes.array(0).sizes[1] : shapes.outputs[0].count();
  for (const Index count : {run, shapes.integer(first + 2), shapes.integer(first + 3)}) {
    if (run == 0 || count % PackedSimd::kNf4Step != 0) return {};
  }
  if (!std::has_single_bit(std::uint64_t(shapes.integer(first + 2)))) return {};
  return multiplies ? nf4_linear : nf4_unpack;
}

}  // namespace teletensor::cpu
