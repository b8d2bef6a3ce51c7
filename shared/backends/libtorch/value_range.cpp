#include "shared/backends/libtorch/value_range.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>

#include <cstring>

namespace teletensor::libtorch {

ValueRange::ValueRange(const at::Tensor& values, Gpu* gpu) : dtype_(values.scalar_type()) {
  const at::Tensor both = at::empty({2}, values.options());
  at::Tensor least = both.select(0, 0);
  at::Tensor greatest = both.select(0, 1);
  at::aminmax_out(least, greatest, values);
  if (both.is_cpu()) {
    take(both.const_data_ptr());
  } else {
    readback_ = gpu->read_soon(static_cast<const char*>(both.const_data_ptr()), both.nbytes());
  }
}

const std::array<at::Scalar, 2>& ValueRange::ends() {
  if (readback_) take(readback_->bytes().data());
  readback_ = nullptr;
  return ends_;
}

void ValueRange::take(const void* bytes) {
  AT_DISPATCH_ALL_TYPES_AND3(at::kBool, at::kHalf, at::kBFloat16, dtype_, "checking values", [&] {
    std::array<scalar_t, 2> both{};
    std::memcpy(static_cast<void*>(both.data()), bytes, sizeof both);
    ends_ = {both[0], both[1]};
  });
}

}  // namespace teletensor::libtorch
