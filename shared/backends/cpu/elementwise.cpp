// Elementwise arithmetic, and the ops that only copy.

#include <algorithm>
#include <cstring>

#include "shared/backends/cpu/routines.h"
#include "shared/kernels/indexing.h"

namespace teletensor::cpu {
namespace {

using kernels::Offsets;

// Calls `loop(inputs..., result, count)` on blocks of the walk, whose first tensor is the result.
template <int N, class Loop>
void map_blocks(const kernels::Walk<N>& walk, const std::array<Array, N>& arrays,
                const Loop& loop) {
  const Offsets<N> step = walk.step();
  divide(walk.count, 1, [&](Index begin, Index end) {
    const Index capacity = std::min(kBlock, end - begin);
    Run y(arrays[0], step[0], capacity);
    Run a(arrays[1], step[1], capacity);
    Run b(arrays[N - 1], step[N - 1], capacity);
    walk.rows(begin, end, [&](Offsets<N> at, Index length) {
      for (Index done = 0; done < length; done += kBlock) {
        const Index count = std::min(kBlock, length - done);
        const auto offset = [&](int i) { return at[i] + (done * step[i]); };
        if constexpr (N == 2) {
          loop(a.read(offset(1), count), y.room(offset(0)), count);
        } else {
          loop(a.read(offset(1), count), b.read(offset(2), count), y.room(offset(0)), count);
        }
        y.commit(offset(0), count);
      }
    });
  });
}

// Whole rows of gather and scatter share an index when they come from `select`.
bool moves_rows(const Frame& shapes, const Array& spread) {
  const Array& indices = shapes.array(2);
  return indices.count() > 0 && shapes.integer(1) + 1 < std::ssize(indices.sizes) &&
         indices.stride_back(1) == 0 && spread.stride_back(1) == 1;
}

Index checked_index(const Frame& frame, std::string_view op, Index offset) {
  const Index index = static_cast<const Index*>(frame.array(2).data)[offset];
  const Index size = frame.array(0).sizes[frame.integer(1)];
  if (index >= 0 && index < size) return index;
  throw Error(ErrorKind::kIndex, op, ": ", describe_bad_index(size), " ", index);
}

// Gives each row's offset in `listed`, in the indices, and in `indexed` before its index is added.
kernels::Walk<3> each_row(const Frame& frame, const Array& listed, const Array& indexed) {
  return kernels::walk(with_axis(listed.sizes, listed.rank() - 1, 1), listed.strides,
                       frame.array(2).strides, with_axis(indexed.strides, frame.integer(1), 0));
}

void gather_rows(const Frame& frame) {
  const Array& x = frame.array(0);
  const Array& y = frame.outputs[0];
  const auto rows = each_row(frame, y, x);
  divide(rows.count, y.size_back(1), [&](Index begin, Index end) {
    rows.points(begin, end, [&](Offsets<3> at) {
      const Index from =
          at[2] + (checked_index(frame, "gather", at[1]) * x.strides[frame.integer(1)]);
      std::memcpy(address(y, at[0]), address(x, from), y.size_back(1) * info(y.dtype).size_bytes);
    });
  });
}

// Threads take columns, since rows may repeat.
void add_to_rows(const Frame& frame) {
  const Array& values = frame.array(3);
  const Array& y = frame.outputs[0];
  const Simd::Binary add = Simd::get().binary("add");
  copy(y, frame.array(0));
  const auto rows = each_row(frame, values, y);
  divide(values.size_back(1), rows.count, [&](Index begin, Index end) {
    rows.points(0, rows.count, [&](Offsets<3> at) {
      float* const to = static_cast<float*>(y.data) + at[2] +
                        (checked_index(frame, "scatter", at[1]) * y.strides[frame.integer(1)]) +
                        begin;
      add(to, static_cast<const float*>(values.data) + at[0] + begin, to, end - begin);
    });
  });
}

}  // namespace

Routine elementwise_routine(const ops::CheckedCall& call, const Frame& shapes) {
  if (!kSimdFloats.contains(call.dtype)) return {};
  const Array& result = shapes.outputs[0];
  if (const Simd::Unary loop = Simd::get().unary(call.info().name)) {
    return
        [loop, walk = kernels::walk(result.sizes, result.strides, shapes.array(0).strides)](
            const Frame& frame) { map_blocks<2>(walk, {frame.outputs[0], frame.array(0)}, loop); };
  }
  const Simd::Binary loop = Simd::get().binary(call.info().name);
  if (loop == nullptr) return {};
  const auto walk =
      kernels::walk(result.sizes, result.strides, shapes.array(0).strides_for(result.sizes),
                    shapes.array(1).strides_for(result.sizes));
  return [loop, walk](const Frame& frame) {
    std::array numbers = {frame.number<float>(0), frame.number<float>(1)};
    const auto input = [&](std::size_t i) {
      return frame.is_tensor(i) ? frame.array(i) : Array{&numbers[i], DType::kF32};
    };
    map_blocks<3>(walk, {frame.outputs[0], input(0), input(1)}, loop);
  };
}

Routine copying_routine(const ops::CheckedCall& call, const Frame& shapes) {
  const DType to = shapes.outputs[0].dtype;
  if (is<ops::Cast>(call) &&
      (to == call.dtype || (kSimdFloats.contains(to) && kSimdFloats.contains(call.dtype)))) {
    return [](const Frame& frame) { copy(frame.outputs[0], frame.array(0)); };
  }
  if (is<ops::Assign>(call) && shapes.is_tensor(1))
    return [](const Frame& frame) { copy(frame.array(0), frame.array(1)); };
  if (is<ops::Concatenate>(call))
    return [](const Frame& frame) { kernels::each_part(frame, copy); };
  if (is<ops::Gather>(call) && moves_rows(shapes, shapes.array(0))) return gather_rows;
  if (is<ops::Scatter>(call) && shapes.flag(4) && to == DType::kF32 &&
      moves_rows(shapes, shapes.array(3)))
    return add_to_rows;
  return {};
}

}  // namespace teletensor::cpu
