// These functions make new tensors.
#pragma once

#include <mutex>

#include "teletensor/tensor.h"

namespace teletensor {

TELETENSOR_API Tensor full(const Shape& shape, Number value, const Device& device,
                           DType dtype = DType::kF32);
inline Tensor zeros(const Shape& shape, const Device& device, DType dtype = DType::kF32) {
  return full(shape, 0, device, dtype);
}
inline Tensor ones(const Shape& shape, const Device& device, DType dtype = DType::kF32) {
  return full(shape, 1, device, dtype);
}
inline Tensor full_like(const Tensor& x, Number value) {
  return full(x.shape(), value, x.device(), x.dtype());
}
inline Tensor zeros_like(const Tensor& x) { return full_like(x, 0); }
inline Tensor ones_like(const Tensor& x) { return full_like(x, 1); }

// Up to `stop`, without it. The dtype is int64, or float32 if any of the numbers is a float.
TELETENSOR_API Tensor arange(Number start, Number stop, Number step, const Device& device,
                             std::optional<DType> dtype = {});
inline Tensor arange(Number stop, const Device& device, std::optional<DType> dtype = {}) {
  return arange(0, stop, 1, device, dtype);
}
TELETENSOR_API Tensor linspace(double first, double last, std::int64_t count, const Device& device,
                               DType dtype = DType::kF32);
TELETENSOR_API Tensor eye(std::int64_t size, const Device& device, DType dtype = DType::kF32);

// The state of a random sequence. It lives in this process, and one seed gives the same numbers on
// every device. Any thread may use it.
class TELETENSOR_API Generator {
 public:
  explicit Generator(std::uint64_t seed) : state_(seed) {}

  // What ops use by default. Until it is seeded it differs from run to run.
  static Generator& global();

  void seed(std::uint64_t seed);
  // The seed of one random op.
  std::uint64_t next();

 private:
  std::mutex mutex_;
  std::uint64_t state_;
};

inline void manual_seed(std::uint64_t seed) { Generator::global().seed(seed); }

// In [0, 1).
TELETENSOR_API Tensor rand(const Shape& shape, const Device& device, DType dtype = DType::kF32,
                           Generator& generator = Generator::global());
TELETENSOR_API Tensor randn(const Shape& shape, const Device& device, DType dtype = DType::kF32,
                            Generator& generator = Generator::global());
// In [low, high).
TELETENSOR_API Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape,
                              const Device& device, DType dtype = DType::kI64,
                              Generator& generator = Generator::global());
// Each element is true with that probability.
TELETENSOR_API Tensor bernoulli(double probability, const Shape& shape, const Device& device,
                                Generator& generator = Generator::global());

}  // namespace teletensor
