// Argsort and scatter by one radix sort of all the elements, whatever the fibers' number and
// length.

#include <bit>

#include "shared/backends/gpu/kernels/launch.h"
#include "shared/backends/gpu/kernels/radix_sort.h"
#include "shared/kernels/reductions.h"

namespace teletensor::gpu {
namespace {

using Key = std::uint64_t;

// Up to this length, the shared kernels' one thread to a fiber is faster.
constexpr Index kShortFiber = 16;

// A key of that many bits that sorts as the value does. NaN is the largest, and the zeros are
// equal.
template <class W>
TT_DEVICE Key key_of(W value, int bits, bool is_signed) {
  const Key sign = Key{1} << (bits - 1);
  const Key all = sign | (sign - 1);
  if constexpr (ops::kIsReal<W>) {
    using Bits = std::conditional_t<sizeof(W) == 4, std::uint32_t, Key>;
    if (ops::is_nan(value)) return all;
    const Key code = value == 0 ? 0 : same_bits<Bits>(value);
    return (code & sign) != 0 ? ~code & all : code | sign;
  } else {
    return (Key(value) + (is_signed ? sign : 0)) & all;
  }
}

// Each value is an element's position among all the fibers'.
template <class W>
void make_keys(const Pairs& pairs, const Frame& frame, int bits, bool with_fibers, Run& run) {
  const kernels::Fibers fibers(frame, frame.integer(1));
  const Walk<2> starts = kernels::Fibers::starts(frame, frame.integer(1));
  const Elements<W> x(frame.array(0));
  const bool is_signed = kSigned.contains(frame.array(0).dtype);
  const Key flip = frame.flag(3) ? ~Key{0} >> (64 - bits) : 0;
  const Launch launch(run);
  launch(kernels::counting(pairs.count), 1, [=] TT_DEVICE(Offsets<1> at) {
    const Index fiber = at[0] / fibers.length;
    const W value = x[starts.at(fiber)[1] + (at[0] % fibers.length * fibers.stride)];
    pairs.keys[at[0]] =
        (key_of(value, bits, is_signed) ^ flip) | (with_fibers ? Key(fiber) << bits : 0);
    pairs.values[at[0]] = at[0];
  });
}

void key_by_fiber(const Pairs& pairs, Index length, Run& run) {
  const Launch launch(run);
  launch(kernels::counting(pairs.count), 1,
         [=] TT_DEVICE(Offsets<1> at) { pairs.keys[at[0]] = pairs.values[at[0]] / length; });
}

void store_order(const Pairs& pairs, const Frame& frame, Run& run) {
  const std::size_t axis = frame.integer(1);
  const Array& result = frame.outputs[0];
  const Index length = frame.array(0).sizes[axis];
  Shape in_pairs = contiguous_strides(without_axis(result.sizes, axis));
  for (Index& stride : in_pairs) stride *= length;
  in_pairs.insert(in_pairs.begin() + std::ptrdiff_t(axis), 1);
  auto* const order = static_cast<Index*>(result.data);
  const Launch launch(run);
  launch(kernels::walk(result.sizes, result.strides, in_pairs), 1,
         [=] TT_DEVICE(Offsets<2> at) { order[at[0]] = pairs.values[at[1]] % length; });
}

bool argsort(const Frame& frame, Run& run) {
  const Array& x = frame.array(0);
  const Index length = x.sizes[frame.integer(1)];
  if (length <= kShortFiber) return false;
  const int bits = kHalves.contains(x.dtype) ? 32 : 8 * info(x.dtype).size_bytes;
  const int fiber_bits = std::bit_width(Key((x.count() / length) - 1));
  const bool at_once = bits + fiber_bits <= 64;
  Pairs pairs = Pairs::in_scratch(x.count(), run);
  kernels::with_compute_type(x.dtype, [&]<class W>() {
    make_keys<W>(pairs, frame, bits, at_once && fiber_bits > 0, run);
  });
  radix_sort(pairs, at_once ? bits + fiber_bits : bits, run);
  if (!at_once) {
    key_by_fiber(pairs, length, run);
    radix_sort(pairs, fiber_bits, run);
  }
  store_order(pairs, frame, run);
  return true;
}

// Each key is an offset in the result, or its end for a bad index. Each value is one in the values.
void key_by_target(const Pairs& pairs, const Frame& frame, Run& run) {
  const Array& result = frame.outputs[0];
  const Array& places = frame.array(2);
  const std::size_t axis = frame.integer(1);
  const Index size = result.sizes[axis];
  const Index stride = result.strides[axis];
  const Index end = result.count();
  const auto* const indices = static_cast<const Index*>(places.data);
  Launch launch(run);
  kernels::Fault* const fault = kernels::index_fault(size, launch);
  launch(kernels::walk(places.sizes, contiguous_strides(places.sizes), places.strides,
                       with_axis(result.strides, axis, 0), frame.array(3).strides),
         1, [=] TT_DEVICE(Offsets<4> at) {
           const Index index = indices[at[1]];
           const bool valid = index >= 0 && index < size;
           if (!valid) fault->raise(index);
           pairs.keys[at[0]] = valid ? at[2] + (index * stride) : end;
           pairs.values[at[0]] = at[3];
         });
}

// One thread takes each run of equal keys, in the order of the indices, so there are no atomics.
template <class W>
void store_runs(const Pairs& pairs, const Frame& frame, Run& run) {
  const Key end = frame.outputs[0].count();
  const bool add = frame.flag(4);
  const Elements<W> values(frame.array(3));
  const Elements<W> y(frame.outputs[0]);
  const Launch launch(run);
  launch(kernels::counting(pairs.count), 1, [=] TT_DEVICE(Offsets<1> at) {
    const Key target = pairs.keys[at[0]];
    const auto in_run = [&](Index i) {
      return i >= 0 && i < pairs.count && pairs.keys[i] == target;
    };
    if (target == end || in_run(add ? at[0] - 1 : at[0] + 1)) return;
    W total = add ? y[target] : values[pairs.values[at[0]]];
    for (Index i = at[0]; add && in_run(i); ++i) total = ops::plus(total, values[pairs.values[i]]);
    y.set(target, total);
  });
}

bool scatter(const Frame& frame, Run& run) {
  const Array& places = frame.array(2);
  const Index length = places.sizes[frame.integer(1)];
  if (length <= kShortFiber || places.count() / length >= kManyThreads / 4) return false;
  copy(frame.outputs[0], frame.array(0), run);
  Pairs pairs = Pairs::in_scratch(places.count(), run);
  key_by_target(pairs, frame, run);
  radix_sort(pairs, std::bit_width(Key(frame.outputs[0].count())), run);
  kernels::with_compute_type(frame.array(0).dtype,
                             [&]<class W>() { store_runs<W>(pairs, frame, run); });
  return true;
}

}  // namespace

Routine sorting_routine(const ops::CheckedCall& call) {
  if (is<ops::Argsort>(call)) return argsort;
  return is<ops::Scatter>(call) ? scatter : Routine();
}

}  // namespace teletensor::gpu
