// Floats of any dtype as doubles, for the simulated libraries.
#pragma once

#include "shared/kernels/frame.h"

namespace teletensor::simulator {

struct Values {
  double operator[](std::int64_t i) const {
    if (dtype == DType::kF64) return static_cast<double*>(data)[i];
    return kernels::Elements<float>({data, dtype})[i];
  }

  void set(std::int64_t i, double value) const {
    if (dtype == DType::kF64) return kernels::Elements<double>({data, dtype}).set(i, value);
    kernels::Elements<float>({data, dtype}).set(i, float(value));
  }

  void* data = nullptr;
  DType dtype = DType::kF32;
};

// In row-major order. No size is 0.
template <class Visit>
void each_position(const Shape& sizes, const Visit& visit) {
  for (Shape at(sizes.size());;) {
    visit(at);
    std::size_t axis = sizes.size();
    while (axis > 0 && ++at[axis - 1] == sizes[axis - 1]) at[--axis] = 0;
    if (axis == 0) return;
  }
}

}  // namespace teletensor::simulator
