// Copies, 16 bytes at a time where the rows allow it.

#include "shared/backends/gpu/kernels/launch.h"

namespace teletensor::gpu {
namespace {

struct alignas(16) Sixteen {
  std::uint32_t words[4];
};

void copy_packs(const Walk<2>& packs, char* to, const char* from, Index element_bytes, Run& run) {
  const Launch launch(run);
  launch(packs, 1, [=] TT_DEVICE(Offsets<2> at) {
    *reinterpret_cast<Sixteen*>(to + (at[0] * element_bytes)) =
        *reinterpret_cast<const Sixteen*>(from + (at[1] * element_bytes));
  });
}

template <class Unit>
void copy_units(char* to, const char* from, Index count, cudaStream_t stream) {
  if (count == 0) return;
  start_points(stream, Grid(count, 1), kernels::counting(count), [=] TT_DEVICE(Offsets<1> at) {
    reinterpret_cast<Unit*>(to)[at[0]] = reinterpret_cast<const Unit*>(from)[at[0]];
  });
}

}  // namespace

void copy_by_kernel(char* to, const char* from, Index size_bytes, cudaStream_t stream) {
  const Index packs = is_aligned(to, 16) && is_aligned(from, 16) ? size_bytes / 16 : 0;
  copy_units<Sixteen>(to, from, packs, stream);
  copy_units<char>(to + (packs * 16), from + (packs * 16), size_bytes - (packs * 16), stream);
}

void copy(const Array& to, const Array& from, Run& run) {
  const Index element_bytes = info(to.dtype).size_bytes;
  const Walk<2> points = kernels::walk(to.sizes, to.strides, from.strides_for(to.sizes));
  const bool adjacent = points.step()[0] == 1 && points.step()[1] == 1;
  auto* const target = static_cast<char*>(to.data);
  const auto* const source = static_cast<const char*>(from.data);
  // A memcpy's ends may not overlap.
  if (adjacent && points.rank == 1 && std::abs(target - source) >= points.count * element_bytes)
    return run.gpu().copy_bytes(target, source, points.count * element_bytes);
  const std::optional<Walk<2>> packs = in_packs(points, 16 / element_bytes);
  if (packs && adjacent && points.rank > 1 && is_aligned(target, 16) && is_aligned(source, 16))
    return copy_packs(*packs, target, source, element_bytes, run);
  Launch launch(run);
  kernels::copy(to, from, launch);
}

Array packed(const Array& from, Run& run) {
  const Array to = run.scratch_array(from.dtype, from.sizes);
  copy(to, from, run);
  return to;
}

Routine copying_routine(const ops::CheckedCall& call) {
  if (is<ops::Cast>(call) && call.outputs.front().dtype() == call.dtype) {
    return [](const Frame& frame, Run& run) {
      copy(frame.outputs[0], frame.array(0), run);
      return true;
    };
  }
  if (is<ops::Assign>(call)) {
    return [](const Frame& frame, Run& run) {
      if (frame.is_tensor(1)) copy(frame.array(0), frame.array(1), run);
      return frame.is_tensor(1);
    };
  }
  if (!is<ops::Concatenate>(call)) return {};
  return [](const Frame& frame, Run& run) {
    kernels::each_part(frame, [&](const Array& to, const Array& from) {
      if (to.count() > 0) copy(to, from, run);
    });
    return true;
  };
}

}  // namespace teletensor::gpu
