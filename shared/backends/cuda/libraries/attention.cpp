// Attention: cuDNN's fused kernel where that applies, and otherwise two products around a softmax.

#include <limits>

#include "shared/backends/cuda/kernels/steps.h"
#include "shared/backends/cuda/libraries/blas.h"
#include "shared/backends/cuda/libraries/dnn_plan.h"
#include "shared/backends/cuda/routines.h"
#include "shared/kernels/indexing.h"

namespace teletensor::cuda {
namespace {

// cuDNN compiles a kernel for each shape. Decoding has a new one with each token, and small calls
// would never earn that back.
constexpr Index kLeastFusedQueries = 64;
constexpr Index kLeastFusedScores = Index{1} << 22;
constexpr Index kWidestFusedHead = 128;
constexpr Index kScoresAtOnce = Index{1} << 24;

bool attend_fused(DnnPlan& plan, const Frame& frame, Run& run) {
  const std::array tensors = {frame.array(0), frame.array(1), frame.array(2), frame.outputs[0]};
  const Array& result = tensors[3];
  alignas(kDnnAlignment) auto scale = frame.number<float>(5);
  alignas(kDnnAlignment) float hidden = -std::numeric_limits<float>::infinity();
  const Index keys = tensors[1].size_back(2);
  if (!kHalves.contains(result.dtype) || frame.is_tensor(3) || !(scale > 0) ||
      result.size_back(2) < kLeastFusedQueries ||
      result.count() / result.size_back(1) < kLeastFusedScores / keys) {
    return false;
  }
  std::array<DnnLayout, 4> layouts;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<DnnLayout> layout = attention_layout(tensors[i]);
    if (!layout || layout->sizes[3] > kWidestFusedHead ||
        !is_aligned(tensors[i].data, kDnnAlignment))
      return false;
    layouts[i] = *layout;
  }
  const auto make = [&] { return attention_graph(layouts, result.dtype, frame.flag(4)); };
  if (!plan.prepare(make, result.dtype, result.count(), run)) return false;
  plan.execute(std::array<void*, 6>{tensors[0].data, tensors[1].data, tensors[2].data, result.data,
                                    &scale, &hidden},
               run);
  return true;
}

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
  return [plan = std::make_shared<DnnPlan>()](const Frame& frame, Run& run) {
    if (!attend_fused(*plan, frame, run)) attend_in_blocks(frame, run);
    return true;
  };
}

}  // namespace teletensor::cuda
