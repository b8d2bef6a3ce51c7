// Ops that need a whole fiber at once: softmax, the norms and the searches.

#include <algorithm>

#include "shared/backends/cpu/routines.h"
#include "shared/kernels/reductions.h"

namespace teletensor::cpu {
namespace {

using kernels::Fibers;
using kernels::Offsets;

constexpr Index kSearched = 256;

// Calls `loop(x, y, length)` for each fiber.
template <class Loop>
void map_fibers(const Frame& frame, const Fibers& fibers, const kernels::Walk<2>& starts,
                const Loop& loop) {
  divide(starts.count, 2 * fibers.length, [&](Index begin, Index end) {
    Run x(frame.array(0), fibers.stride, fibers.length);
    Run y(frame.outputs[0], fibers.result_stride, fibers.length);
    starts.points(begin, end, [&](Offsets<2> at) {
      loop(x.read(at[1], fibers.length), y.room(at[0]), fibers.length);
      y.commit(at[0], fibers.length);
    });
  });
}

Routine softmax(const Frame& shapes, bool logarithm) {
  const std::size_t axis = shapes.integer(1);
  return [logarithm, fibers = Fibers(shapes, axis),
          starts = Fibers::starts(shapes, axis)](const Frame& frame) {
    map_fibers(frame, fibers, starts,
               [&, loop = Simd::get().softmax](const float* x, float* y, Index length) {
                 loop(x, logarithm, y, length);
               });
  };
}

Routine norm(const Frame& shapes, bool centre) {
  const std::size_t axis = shapes.array(0).rank() - 1;
  return [centre, fibers = Fibers(shapes, axis),
          starts = Fibers::starts(shapes, axis)](const Frame& frame) {
    std::array<std::optional<Run>, 2> runs;
    const auto affine = [&](std::size_t i) -> const float* {
      if (i >= frame.count() || !frame.is_tensor(i)) return nullptr;
      return runs[i - 2]
          .emplace(frame.array(i), frame.array(i).strides[0], fibers.length)
          .read(0, fibers.length);
    };
    map_fibers(frame, fibers, starts,
               [centre, weight = affine(2), bias = affine(3), epsilon = frame.number<float>(1),
                loop = Simd::get().normalize](const float* x, float* y, Index length) {
                 loop(x, weight, bias, centre, epsilon, y, length);
               });
  };
}

// Finds the best block by its extreme, and only then looks at that block's elements.
template <class Op>
Routine search(const Frame& shapes, std::string_view fold) {
  const std::size_t axis = shapes.integer(1);
  return [extreme = Simd::get().fold(fold), fibers = Fibers(shapes, axis),
          starts = Fibers::starts(shapes, axis)](const Frame& frame) {
    divide(starts.count, fibers.length, [&](Index begin, Index end) {
      Run x(frame.array(0), fibers.stride, kSearched);
      starts.points(begin, end, [&](Offsets<2> at) {
        const auto size = [&](Index first) { return std::min(kSearched, fibers.length - first); };
        const auto block = [&](Index first) {
          return x.read(at[1] + (first * fibers.stride), size(first));
        };
        Index place = 0;
        float best = extreme(block(0), size(0));
        for (Index first = kSearched; first < fibers.length; first += kSearched) {
          if (const float next = extreme(block(first), size(first)); Op::replaces(next, best)) {
            best = next;
            place = first;
          }
        }
        const float* const values = block(place);
        const float* const found = std::find_if(values, values + size(place), [&](float value) {
          return value == best || std::isnan(value);
        });
        static_cast<Index*>(frame.outputs[0].data)[at[0]] = place + (found - values);
      });
    });
  };
}

}  // namespace

Routine fiber_routine(const ops::CheckedCall& call, const Frame& shapes) {
  if (!kSimdFloats.contains(call.dtype)) return {};
  if (is<ops::Softmax>(call) || is<ops::LogSoftmax>(call))
    return softmax(shapes, is<ops::LogSoftmax>(call));
  if (is<ops::LayerNorm>(call) || is<ops::RmsNorm>(call))
    return norm(shapes, is<ops::LayerNorm>(call));
  if (is<ops::Argmax>(call)) return search<ops::Argmax>(shapes, "max");
  if (is<ops::Argmin>(call)) return search<ops::Argmin>(shapes, "min");
  return {};
}

}  // namespace teletensor::cpu
