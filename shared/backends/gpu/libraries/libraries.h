// These are the vendor's libraries on one GPU. They are for one thread at a time, with that GPU
// current. A handle is made on first use, since it takes time and memory.
#pragma once

#include <memory>

#include "shared/backends/gpu/plan/matrices.h"

namespace teletensor::gpu {

class Run;

// An operand of one strided-batched product.
struct Matrices {
  void* data = nullptr;
  DType dtype = DType::kF32;
  BlasMatrix each;
  std::int64_t stride = 0;
};

// The address of a 0 or a 1, of the type that products of that dtype are summed in.
inline const void* blas_factor(std::size_t value, DType dtype) {
  static constexpr std::array<float, 2> kFloatFactors = {0, 1};
  static constexpr std::array<double, 2> kDoubleFactors = {0, 1};
  if (dtype == DType::kF64) return &kDoubleFactors.at(value);
  return &kFloatFactors.at(value);
}

class Libraries {
 public:
  // The vendor's folder defines this.
  static std::unique_ptr<Libraries> make();

  virtual ~Libraries() = default;

  // Makes every handle, to see that it can.
  virtual void start() = 0;

  // False if it has no algorithm for those. Sums are in at least float32, and never TF32.
  virtual bool multiply(const Matrices& left, const Matrices& right, const Matrices& result,
                        std::int32_t count, Run& run) = 0;
};

}  // namespace teletensor::gpu
