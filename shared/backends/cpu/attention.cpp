// Attention for a block of queries at a time, so that their scores stay in the cache.

#include <algorithm>

#include "shared/backends/cpu/matmul.h"
#include "shared/backends/cpu/routines.h"

namespace teletensor::cpu {
namespace {

constexpr Index kQueries = 48;

Staged as_rows(const Array& input) {
  return {input, DType::kF32, Matrix::in(input, 0).by_rows(), Staged::kBatchedInput};
}

Shape flipped(Shape list) {
  std::swap(list[list.size() - 2], list.back());
  return list;
}

class Attention {
 public:
  explicit Attention(const Frame& frame)
      : queries_(as_rows(frame.array(0))),
        flipped_sizes_(flipped(frame.sizes(1))),
        flipped_strides_(flipped(frame.tensor(1).strides())),
        flipped_keys_{frame.array(1).data, frame.array(1).dtype, flipped_sizes_, flipped_strides_},
        keys_(flipped_keys_, DType::kF32,
              queries_->size_back(2) <= kFewRows && Matrix::in(frame.array(1), 0).by_rows(),
              Staged::kBatchedInput),
        values_(as_rows(frame.array(2))),
        y_(frame.outputs[0], DType::kF32, true, Staged::kResult),
        mask_(frame.array(3)),
        causal_(frame.flag(4)),
        scale_(frame.number<float>(5)) {}

  void run() const {
    const auto batch =
        kernels::walk(ops::batch_of(y_->sizes), y_->strides, queries_->strides, keys_->strides,
                      values_->strides, mask_.data != nullptr ? mask_.strides : y_->strides);
    const Index count = queries_->size_back(2);
    const Index blocks = divide_up(count, kQueries);
    const Index scored = checked_multiply(std::min(kQueries, count), keys_->size_back(1));
    divide(batch.count * blocks, scored * 16, [&](Index begin, Index end) {
      const auto scores = allocate_array<float>(scored);
      for (Index item = begin; item < end; ++item) {
        // Later blocks see more keys, so they alternate with earlier ones to even out the threads.
        const Index turn = item % blocks;
        const Index first = kQueries * (turn % 2 == 0 ? turn / 2 : blocks - 1 - (turn / 2));
        attend(batch.at(item / blocks), first, std::min(kQueries, count - first), scores.get());
      }
    });
    y_.commit();
  }

 private:
  Index visible_to(Index query) const {
    return causal_ ? std::min(query + 1, keys_->size_back(1)) : keys_->size_back(1);
  }

  void attend(const kernels::Offsets<5>& at, Index first, Index count, float* scores) const {
    const Index seen = visible_to(first + count - 1);
    const auto rows = [](const Staged& array, Index offset, Index from, Index length) {
      return Matrix::in(*array, offset).part(from, length, 0, array->size_back(1));
    };
    const Matrix shares{reinterpret_cast<char*>(scores), DType::kF32, count, seen, seen, 1};
    multiply(rows(queries_, at[1], first, count),
             Matrix::in(*keys_, at[2]).part(0, keys_->size_back(2), 0, seen), shares);
    for (Index query = first; query < first + count; ++query, scores += seen) {
      const Index visible = visible_to(query);
      adjust(scores, visible, at[4] + (mask_.data != nullptr ? query * mask_.stride_back(2) : 0));
      const bool any = Simd::get().softmax(scores, false, scores, visible);
      std::fill(scores + (any ? visible : 0), scores + seen, 0.0F);
    }
    multiply(shares, rows(values_, at[3], 0, seen), rows(y_, at[0], first, count));
  }

  // Applies the scale and the mask.
  void adjust(float* scores, Index count, Index mask_offset) const {
    const float scale = scale_;
#pragma omp simd
    for (Index i = 0; i < count; ++i) scores[i] *= scale;
    if (mask_.data == nullptr) return;
    const Index step = mask_.stride_back(1);
    if (mask_.dtype == DType::kBool) {
      const auto* const allowed = static_cast<const std::uint8_t*>(mask_.data) + mask_offset;
      for (Index i = 0; i < count; ++i) scores[i] = allowed[i * step] != 0 ? scores[i] : -INFINITY;
    } else {
      const kernels::Elements<float> bias(mask_);
      for (Index i = 0; i < count; ++i) scores[i] += bias[mask_offset + (i * step)];
    }
  }

  Staged queries_;
  // The keys are multiplied as [..., depth, keys].
  Shape flipped_sizes_, flipped_strides_;
  Array flipped_keys_;
  Staged keys_, values_, y_;
  const Array& mask_;
  bool causal_;
  float scale_;
};

}  // namespace

Routine attention_routine(const ops::CheckedCall& call, const Frame& shapes) {
  if (!is<ops::Attention>(call) || !kSimdFloats.contains(call.dtype) ||
      shapes.array(1).count() == 0)
    return {};
  return [](const Frame& frame) { Attention(frame).run(); };
}

}  // namespace teletensor::cpu
