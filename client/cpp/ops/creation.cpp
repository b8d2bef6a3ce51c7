#include <cmath>
#include <random>

#include "client/cpp/ops/checks.h"
#include "shared/base/split_mix.h"

namespace teletensor {

using namespace detail;

namespace {

bool is_real(const Number& number) { return std::holds_alternative<double>(number.value); }

std::int64_t count_steps(Number start, Number stop, Number step) {
  constexpr double kMaxCount = 0x1p62;
  const auto real = [](const Number& number) {
    return std::get<double>(fitted("arange", number, DType::kF64).value);
  };
  const double steps = std::ceil((real(stop) - real(start)) / real(step));
  require(real(step) != 0 && std::abs(steps) < kMaxCount, "arange", "there is no range from ",
          real(start), " to ", real(stop), " in steps of ", real(step));
  if (is_real(start) || is_real(stop) || is_real(step))
    return std::max<std::int64_t>(std::int64_t(steps), 0);
  // Doubles can't tell large integers apart.
  const auto integral = [](const Number& number) {
    return std::visit([](auto value) { return __int128_t(value); }, number.value);
  };
  const __int128_t reach =
      integral(stop) - integral(start) + integral(step) - (integral(step) > 0 ? 1 : -1);
  return std::max<std::int64_t>(std::int64_t(reach / integral(step)), 0);
}

}  // namespace

Tensor full(const Shape& shape, Number value, const Device& device, DType dtype) {
  return run("full", {shape, dtype, fitted("full", value, dtype)}, {.device = &device});
}

Tensor arange(Number start, Number stop, Number step, const Device& device,
              std::optional<DType> dtype) {
  const bool real = is_real(start) || is_real(stop) || is_real(step);
  const DType type = dtype.value_or(real ? DType::kF32 : DType::kI64);
  require(!real || kFloats.contains(type), "arange", "a range of floats needs a float dtype, not ",
          type);
  const Number stride = kFloats.contains(type) ? fitted("arange", step, type) : step;
  return run("arange",
             {Shape{count_steps(start, stop, step)}, type, fitted("arange", start, type), stride},
             {.device = &device});
}

Tensor linspace(double first, double last, std::int64_t count, const Device& device, DType dtype) {
  require(count >= 0 && kFloats.contains(dtype), "linspace", "it can't make ", count, " values of ",
          dtype);
  const Number step = count > 1 ? (last - first) / double(count - 1) : 0;
  const Tensor values =
      run("arange", {Shape{count}, dtype, Number(first), step}, {.device = &device});
  if (count > 1) values[-1].copy_from(last);
  return values;
}

Tensor eye(std::int64_t size, const Device& device, DType dtype) {
  const Tensor matrix = zeros({size, size}, device, dtype);
  matrix.flatten()[Slice({}, {}, size + 1)].copy_from(1);
  return matrix;
}

Generator& Generator::global() {
  static Generator& generator = *[] {
    std::random_device entropy;
    return new Generator(std::uint64_t{entropy()} << 32 | entropy());
  }();
  return generator;
}

void Generator::seed(std::uint64_t seed) {
  const std::scoped_lock lock(mutex_);
  state_ = seed;
}

// SplitMix64, so that neighbouring seeds share no op's numbers.
std::uint64_t Generator::next() {
  const std::scoped_lock lock(mutex_);
  return split_mix(state_ += kSplitMixIncrement);
}

Tensor rand(const Shape& shape, const Device& device, DType dtype, Generator& generator) {
  return run("rand", {shape, dtype}, {&device, generator.next()});
}

Tensor detail::initial_weights(const Shape& shape, std::int64_t inputs, const Device& device) {
  const double bound = inputs > 0 ? 1 / std::sqrt(double(inputs)) : 0;
  return (rand(shape, device) * (2 * bound)) - bound;
}

Tensor randn(const Shape& shape, const Device& device, DType dtype, Generator& generator) {
  return run("randn", {shape, dtype}, {&device, generator.next()});
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const Device& device,
               DType dtype, Generator& generator) {
  if (low < high) {
    fitted("randint", low, dtype);
    fitted("randint", high - 1, dtype);
  }
  return run("randint", {shape, dtype, low, high}, {&device, generator.next()});
}

Tensor bernoulli(double probability, const Shape& shape, const Device& device,
                 Generator& generator) {
  require(probability >= 0 && probability <= 1, "bernoulli", "the probability ", probability,
          " is not between 0 and 1");
  return rand(shape, device, DType::kF32, generator) < probability;
}

}  // namespace teletensor
