// These present tensors of any layout and any float dtype up to 32 bits, as the consecutive floats
// that the SIMD loops take.
#pragma once

#include "shared/backends/cpu/allocator.h"
#include "shared/backends/cpu/simd.h"
#include "shared/backends/cpu/threads.h"

namespace teletensor::cpu {

inline constexpr DTypes kSimdFloats = kHalves | DTypes{DType::kF32};

// How many elements to convert at a time, so that they are still in the first cache when used.
inline constexpr Index kBlock = 2048;

inline char* address(const Array& array, Index offset) {
  return static_cast<char*>(array.data) + (offset * info(array.dtype).size_bytes);
}

// Evenly spaced elements of an array, for one thread. It copies only if it must.
class Run {
 public:
  Run(const Array& array, Index step, Index capacity)
      : array_(array), step_(step), capacity_(capacity) {}

  bool direct() const { return step_ == 1 && array_.dtype == DType::kF32; }

  const float* read(Index offset, Index count) {
    return direct() ? room(offset) : convert(offset, count);
  }

  // Where to put results, which `commit` then stores.
  float* room(Index offset) {
    return direct() ? static_cast<float*>(array_.data) + offset : buffer();
  }
  void commit(Index offset, Index count) { store(room(offset), offset, count); }

  void store(const float* values, Index offset, Index count);

 private:
  float* buffer();
  const float* convert(Index offset, Index count);

  const Array& array_;
  Index step_;
  Index capacity_;
  std::shared_ptr<float[]> buffer_;
  Index repeated_offset_ = -1;  // With a step of 0, the element that fills the buffer.
  Index repeated_count_ = 0;
};

// `from` is broadcast. The dtypes are the same, or both among kSimdFloats.
void copy(const Array& to, const Array& from);

// The array itself if it will do, or else a contiguous one in that dtype.
class Staged {
 public:
  enum Use : std::uint8_t { kInput, kBatchedInput, kResult };

  Staged(const Array& original, DType dtype, bool layout_will_do, Use use);
  Staged(const Staged&) = delete;
  Staged& operator=(const Staged&) = delete;

  const Array& operator*() const { return array_; }
  const Array* operator->() const { return &array_; }

  // Hands a result to the original.
  void commit() const {
    if (memory_) copy(original_, array_);
  }

 private:
  const Array& original_;
  Array array_;
  Shape strides_;
  std::shared_ptr<void> memory_;
};

}  // namespace teletensor::cpu
