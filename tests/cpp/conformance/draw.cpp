#include <numeric>

#include "shared/backends/libtorch/types.h"
#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {

std::int64_t Draw::axis(const Shape& shape) {
  const std::int64_t rank = std::max<std::int64_t>(std::ssize(shape), 1);
  return between(-rank, rank - 1);
}

Shape Draw::order(std::size_t rank) {
  Shape all(rank);
  std::iota(all.begin(), all.end(), 0);
  std::ranges::shuffle(all, random_);
  return all;
}

Shape Draw::axes(const Shape& shape) {
  Shape some = order(shape.size());
  some.resize(between(0, std::ssize(shape)));
  for (std::int64_t& axis : some) axis -= flag() ? std::ssize(shape) : 0;
  return some;
}

Shape Draw::shape(std::int64_t least_rank) {
  const bool large = flavour == Flavour::kLarge;
  Shape sizes(flavour == Flavour::kScalar
                  ? least_rank
                  : between(std::max<std::int64_t>(least_rank, 1),
                            std::max<std::int64_t>(least_rank, large ? 3 : 4)));
  std::int64_t count = 1;
  for (std::int64_t& size : sizes) count *= size = between(1, 5);
  if (flavour == Flavour::kEmpty) sizes[between(0, std::ssize(sizes) - 1)] = 0;
  if (large) sizes[between(0, std::ssize(sizes) - 1)] *= between(34000, 40000) / count;
  return sizes;
}

Shape Draw::narrower(Shape shape) {
  if (flag()) return shape;
  shape.erase(shape.begin(), shape.begin() + between(0, std::ssize(shape)));
  for (std::int64_t& size : shape) size = between(0, 2) == 0 ? 1 : size;
  return shape;
}

Drawn Draw::viewed(const Shape& shape, at::ScalarType type, const std::function<double()>& next) {
  const bool strided =
      flavour == Flavour::kStrided || (flavour != Flavour::kPlain && between(0, 2) == 0);
  Drawn drawn{{}, Shape(shape.size(), 1), order(shape.size()), shape, false};
  if (!strided) std::ranges::sort(drawn.order);
  Shape sizes(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t size = flavour == Flavour::kExpanded && flag() ? 1 : shape[axis];
    const std::int64_t step = drawn.steps[drawn.order[axis]] =
        strided && between(0, 2) == 0 ? 2 : 1;
    sizes[drawn.order[axis]] = size * step;
  }
  drawn.base = at::empty(sizes, at::kDouble);
  std::generate_n(drawn.base.data_ptr<double>(), drawn.base.numel(), next);
  drawn.base = (at::isFloatingType(type) ? drawn.base : drawn.base.to(at::kLong)).to(type);
  return drawn;
}

Drawn Draw::values(const Shape& shape, double low, double high) {
  constexpr std::array<double, 6> kSpecial = {NAN, INFINITY, -INFINITY, 0.0, -0.0, 1};
  Drawn drawn = viewed(shape, libtorch::to_aten(dtype), [&]() -> double {
    // Unoptimised, std::uniform_real_distribution takes two logarithms for each value.
    const double value = (double(random_()) * 0x1p-64 * (high - low)) + low;
    if (dtype == DType::kBool) return flag();
    if (kUnsigned.contains(dtype)) return std::abs(value * 10);
    if (kSigned.contains(dtype)) return value * 10;
    return flavour == Flavour::kSpecial && between(0, 3) == 0 ? kSpecial[between(0, 5)] : value;
  });
  drawn.takes_dtype = true;
  return drawn;
}

Drawn Draw::indices(const Shape& shape, std::int64_t limit) {
  return viewed(shape, at::kLong,
                [&] { return double(between(0, std::max<std::int64_t>(limit - 1, 0))); });
}

Drawn Draw::mask(const Shape& shape) {
  return viewed(shape, at::kBool, [&] { return double(flag()); });
}

Drawn Draw::given(const at::Tensor& values) {
  Shape order(values.dim());
  std::iota(order.begin(), order.end(), 0);
  return {values.contiguous(), {}, order, values.sizes().vec(), false};
}

Tensor from_aten(const at::Tensor& values, const Device& device) {
  const at::Tensor plain = values.detach().contiguous();
  return Tensor::from_bytes({static_cast<const std::byte*>(plain.data_ptr()), plain.nbytes()},
                            plain.sizes().vec(), libtorch::from_aten(plain.scalar_type()), device);
}

at::Tensor to_aten(const Tensor& tensor) {
  at::Tensor values = at::empty(tensor.shape(), libtorch::to_aten(tensor.dtype()));
  tensor.read_bytes({static_cast<std::byte*>(values.data_ptr()), values.nbytes()});
  return values;
}

}  // namespace teletensor::testing
