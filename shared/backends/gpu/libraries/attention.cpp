// Attention, as two products around a softmax.

#include "shared/backends/gpu/kernels/steps.h"
#include "shared/backends/gpu/libraries/matmul.h"
#include "shared/backends/gpu/routines.h"
#include "shared/kernels/indexing.h"

namespace teletensor::gpu {
namespace {

constexpr Index kScoresAtOnce = Index{1} << 24;

// Some of the rows of each matrix in a batch, which may be transposed.
class Block {
 public:
  Block(const Array& entire, Index first_row, Index rows, bool transposed = false)
      : data_(kernels::advanced(entire, first_row * entire.stride_back(2))),
        dtype_(entire.dtype),
        sizes_(with_axis(entire.sizes, entire.rank() - 2, rows)),
        strides_(entire.strides.begin(), entire.strides.end()) {
    if (!transposed) return;
    std::swap(sizes_[sizes_.size() - 2], sizes_.back());
    std::swap(strides_[strides_.size() - 2], strides_.back());
  }

  operator Array() const { return {data_, dtype_, sizes_, strides_}; }

 private:
  void* data_;
  DType dtype_;
  Shape sizes_;
  Shape strides_;
};

// A block of queries at a time, which bounds the memory, and lets causal attention skip later keys.
void attend_in_blocks(const Frame& frame, Run& run) {
  const Array& result = frame.outputs[0];
  const Array& mask = frame.array(3);
  const auto usable = [&](const Array& x) { return needs_packing(x, result) ? packed(x, run) : x; };
  const Array queries = usable(frame.array(0));
  const Array keys = usable(frame.array(1));
  const Array values = usable(frame.array(2));
  const Index length = keys.size_back(2);
  const Index rows = result.size_back(2);
  const Index batch = count_elements(ops::batch_of(result.sizes));
  const Index block = std::clamp<Index>(kScoresAtOnce / batch / length, 1, rows);
  const bool causal = frame.flag(4);
  for (Index first = 0; first < rows; first += block) {
    Run step(run.gpu());  // Its scratch goes back to the pool for the next block.
    const Index count = std::min(block, rows - first);
    const Index visible = causal ? std::min(length, first + count) : length;
    const Shape sizes =
        with_axis(with_axis(result.sizes, result.rank() - 2, count), result.rank() - 1, visible);
    const Array weights = step.scratch_array(result.dtype, sizes);
    const Array scores =
        kHalves.contains(result.dtype) ? step.scratch_array(DType::kF32, sizes) : weights;
    multiply(scores, Block(queries, first, count), Block(keys, 0, visible, true), step);
    Scores given{scores, mask, causal, frame.number<double>(5), first};
    if (mask.data != nullptr)
      given.mask.data = kernels::advanced(mask, first * mask.stride_back(2));
    weigh_scores(weights, given, step);
    multiply(Block(result, first, count), weights, Block(values, 0, visible), step);
  }
}

}  // namespace

Routine attention_routine(const ops::CheckedCall& call) {
  if (!is<ops::Attention>(call)) return {};
  return [](const Frame& frame, Run& run) {
    attend_in_blocks(frame, run);
    return true;
  };
}

}  // namespace teletensor::gpu
