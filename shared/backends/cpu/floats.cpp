#include "shared/backends/cpu/floats.h"

#include <algorithm>
#include <cstring>

namespace teletensor::cpu {
namespace {

using kernels::Offsets;

template <class T>
void copy_bits(const Array& to, const Array& from, const kernels::Walk<2>& walk, Index begin,
               Index end) {
  const Offsets<2> step = walk.step();
  walk.rows(begin, end, [&](Offsets<2> at, Index length) {
    T* const y = static_cast<T*>(to.data) + at[0];
    const T* const x = static_cast<const T*>(from.data) + at[1];
    if (step[0] == 1 && step[1] == 1) {
      std::memmove(y, x, length * sizeof(T));
    } else if (step[0] == 1 && step[1] == 0) {
      std::fill_n(y, length, T(*x));
    } else {
      for (Index i = 0; i < length; ++i) y[i * step[0]] = x[i * step[1]];
    }
  });
}

void convert_floats(const Array& to, const Array& from, const kernels::Walk<2>& walk, Index begin,
                    Index end) {
  const Offsets<2> step = walk.step();
  Run y(to, step[0], kBlock);
  Run x(from, step[1], kBlock);
  walk.rows(begin, end, [&](Offsets<2> at, Index length) {
    for (Index done = 0; done < length; done += kBlock) {
      const Index count = std::min(kBlock, length - done);
      y.store(x.read(at[1] + (done * step[1]), count), at[0] + (done * step[0]), count);
    }
  });
}

}  // namespace

float* Run::buffer() {
  if (!buffer_) buffer_ = allocate_array<float>(capacity_);
  return buffer_.get();
}

const float* Run::convert(Index offset, Index count) {
  float* const values = buffer();
  const kernels::Elements<float> elements(array_);
  if (step_ == 1) {
    Simd::get().widen(address(array_, offset), array_.dtype, values, count);
  } else if (step_ != 0) {
    for (Index i = 0; i < count; ++i) values[i] = elements[offset + (i * step_)];
  } else if (offset != repeated_offset_ || count > repeated_count_) {
    std::fill_n(values, count, elements[offset]);
    repeated_offset_ = offset;
    repeated_count_ = count;
  }
  return values;
}

void Run::store(const float* values, Index offset, Index count) {
  if (direct()) {
    if (values != room(offset)) std::copy_n(values, count, room(offset));
  } else if (step_ == 1) {
    Simd::get().narrow(values, address(array_, offset), array_.dtype, count);
  } else {
    const kernels::Elements<float> elements(array_);
    for (Index i = 0; i < count; ++i) elements.set(offset + (i * step_), values[i]);
  }
}

void copy(const Array& to, const Array& from) {
  const auto walk = kernels::walk(to.sizes, to.strides, from.strides_for(to.sizes));
  const int size = info(to.dtype).size_bytes;
  const auto loop = to.dtype != from.dtype ? convert_floats
                    : size == 1            ? copy_bits<std::uint8_t>
                    : size == 2            ? copy_bits<std::uint16_t>
                    : size == 4            ? copy_bits<std::uint32_t>
                                           : copy_bits<std::uint64_t>;
  divide(walk.count, 1, [&](Index begin, Index end) { loop(to, from, walk, begin, end); });
}

Staged::Staged(const Array& original, DType dtype, bool layout_will_do, Use use)
    : original_(original), array_(original) {
  if (layout_will_do && original.dtype == dtype) return;
  // A matrix that is broadcast over a batch is copied once.
  Shape sizes(original.sizes.begin(), original.sizes.end());
  for (std::size_t axis = 0; use == kBatchedInput && axis + 2 < sizes.size(); ++axis) {
    if (original.strides[axis] == 0) sizes[axis] = 1;
  }
  const Layout layout = contiguous_layout(dtype, sizes);
  memory_ = allocate(layout.extent_bytes());
  strides_ = broadcast_strides(sizes, layout.strides(), original.sizes);
  array_ = {memory_.get(), dtype, original.sizes, strides_};
  if (use != kResult)
    copy({memory_.get(), dtype, sizes, layout.strides()},
         {original.data, original.dtype, sizes, original.strides});
}

}  // namespace teletensor::cpu
