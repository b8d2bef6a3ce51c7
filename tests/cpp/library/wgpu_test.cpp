// What the conformance suite's samples are too small or too tame to reach on a wgpu device:
// WebGPU's limits, and the arithmetic that WGSL lacks.

#include <cmath>
#include <random>

#include "shared/backends/plugin.h"
#include "shared/tensor/small_float.h"
#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using Longs = std::vector<std::int64_t>;

class Wgpu : public ::testing::Test {
 protected:
  void SetUp() override {
    TT_SKIP_WITHOUT_GPU("Wgpu");
    manual_seed(0);
  }

  // The host's plain loops are the reference, and the conformance suite holds those to ATen.
  void expect_as_on_host(const std::vector<Tensor>& inputs,
                         const std::function<Tensor(const std::vector<Tensor>&)>& compute,
                         double tolerance = 0) const {
    std::vector<Tensor> moved = inputs;
    for (Tensor& each : moved) each = each.to_device(device);
    const Tensor expected = compute(inputs);
    const Tensor found = compute(moved).to_device(host);
    if (tolerance == 0) {
      EXPECT_TRUE(all((found == expected) | (isnan(found) & isnan(expected))).item<bool>())
          << found << expected;
    } else {
      EXPECT_LE(max(abs(found - expected)).item<double>(),
                tolerance * max(abs(expected)).item<double>());
    }
  }

  Device host = Device::host();
  Device device = device_named("Wgpu");
};

// Lavapipe binds 128 MiB, which is also all that WebGPU promises. It takes over 65,535 workgroups.
TEST_F(Wgpu, ATensorMayBeLargerThanABinding) {
  constexpr std::int64_t kEdge = 1 << 25;
  constexpr std::int64_t kCount = kEdge + 4096;
  const Tensor x = arange(kCount, device, DType::kI32);
  const Slice around(kEdge - 2, kEdge + 2);
  EXPECT_EQ(x[around].to_vector<std::int64_t>(), (Longs{kEdge - 2, kEdge - 1, kEdge, kEdge + 1}));
  EXPECT_EQ(sum(x).item<std::int64_t>(), kCount * (kCount - 1) / 2);
  EXPECT_EQ(argmax(x, 0).item<std::int64_t>(), kCount - 1);
  EXPECT_EQ((x + x[Slice(1, 2)])[around].to_vector<std::int64_t>(),
            (Longs{kEdge - 1, kEdge, kEdge + 1, kEdge + 2}));
  const Longs places = {kCount - 1, 0, kEdge, kEdge - 1};
  EXPECT_EQ(gather(x, 0, Tensor::from(places, device)).to_vector<std::int64_t>(), places);

  x[Slice(kEdge - 1, kEdge + 3)].copy_from(x[around]);
  EXPECT_EQ(x[around].to_vector<std::int64_t>(), (Longs{kEdge - 2, kEdge - 2, kEdge - 1, kEdge}));

  // Row r holds 4096 * r and on, so its sum is known.
  const Tensor weights = arange(kCount, device, DType::kF32).reshape({-1, 4096});
  const Floats sums = values_of(matmul(ones({1, 4096}, device), weights.transpose()));
  for (const std::int64_t row : {0, 8191, 8192})
    EXPECT_NEAR(sums[row] / (4096.0 * ((4096.0 * double(row)) + 2047.5)), 1, 1e-4) << row;
}

TEST_F(Wgpu, BytesAreWrittenAndReadAtAnyOffset) {
  constexpr std::uint64_t kEdge = 128 << 20;
  const std::unique_ptr<Backend> backend = load_plugin("wgpu").make_backend({{{"wgpu", 0}}});
  const std::unique_ptr<Buffer> buffer = backend->allocate({}, kEdge + 15);
  constexpr std::uint64_t kStart = kEdge - 16;
  std::string expected(31, '.');
  backend->write(*buffer, kStart, expected);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (char letter = 'A'; letter <= 'z'; ++letter) {
    const std::size_t at = random() % expected.size();
    const std::string text(1 + (random() % (expected.size() - at)), letter);
    backend->write(*buffer, kStart + at, text);
    expected.replace(at, text.size(), text);
    const std::size_t from = random() % expected.size();
    std::string found(expected.size() - from, 0);
    backend->read(*buffer, kStart + from, found);
    ASSERT_EQ(found, expected.substr(from));
  }
}

TEST_F(Wgpu, NarrowWritesSpareTheirNeighbours) {
  for (const DType dtype : {DType::kU8, DType::kI16, DType::kBF16}) {
    for (const Slice& slice : {Slice(1, 8193), Slice(4, 8196), Slice(3, {}, 2), Slice(2, 7)}) {
      expect_as_on_host({randint(0, 100, {8199}, host).astype(dtype)}, [&](const auto& in) {
        Tensor x = in[0].clone();
        x[slice].copy_from(flip(x, {0})[slice]);
        x[Slice(0, 5)].copy_from(x[Slice(1, 6)]);
        return x;
      });
    }
  }
}

TEST_F(Wgpu, IntegersHaveAllOfTheirBits) {
  Longs values = {INT64_MIN, INT64_MAX, -1, 1, 2, -3, 31, 32, 33, 63, 64, UINT32_MAX, 1LL << 32};
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed)
  while (values.size() < 60) values.push_back((std::int64_t(random()) >> (random() % 60)) | 1);
  using Binary = Tensor (*)(const Value&, const Value&);
  for (const DType dtype : {DType::kI64, DType::kU64}) {
    const Tensor x = Tensor::from(values, host).astype(dtype);
    for (const Binary op : std::vector<Binary>{add, subtract, multiply, floor_divide, remainder,
                                               pow, maximum, left_shift, right_shift, less})
      expect_as_on_host({x}, [&](const auto& in) { return op(in[0].reshape({-1, 1}), in[0]); });
    for (const DType to : {DType::kF64, DType::kF32, DType::kBF16, DType::kI16, DType::kBool})
      expect_as_on_host({x}, [&](const auto& in) { return in[0].astype(to); });
    const Floats reals = {NAN,       INFINITY, -INFINITY, 0x1p63F, -0x1p63F,
                          0x1.8p63F, 3e9F,     -0.9F,     -7.5F};
    expect_as_on_host({Tensor::from(reals, host)},
                      [&](const auto& in) { return in[0].astype(dtype); });
  }
}

// From far below 1 to the largest, on both sides of zero.
template <class T>
std::vector<T> every_magnitude() {
  std::vector<T> values = {0, -T(0), 1, -1, T(INFINITY), -T(INFINITY), T(NAN)};
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<T> significand(-2, 2);
  constexpr int kTop = std::numeric_limits<T>::max_exponent - 1;
  while (values.size() < 4000) {
    const int reach = values.size() % 2 == 0 ? 9 : kTop;
    const T value = std::ldexp(significand(random), int(random() % (2 * reach)) - reach);
    if (std::isnormal(value)) values.push_back(value);
  }
  return values;
}

// A GPU may flush subnormal numbers to zero.
template <class T>
void expect_within_units(T found, T expected, double units, const std::string& what) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(expected) ? std::isnan(found) : found == expected) return;
  ASSERT_NEAR(found, expected,
              (units * Limits::epsilon() * std::abs(expected)) + (4 * Limits::min()))
      << what;
}

template <class T>
void expect_accurate_functions(const Device& device) {
  const std::vector<T> x = every_magnitude<T>();
  using Wide = long double;
  const std::vector<std::tuple<const char*, Tensor (*)(const Tensor&), Wide (*)(Wide)>> functions =
      {{"sqrt", sqrt, sqrtl}, {"exp", exp, expl},    {"expm1", expm1, expm1l},
       {"log", log, logl},    {"log2", log2, log2l}, {"log1p", log1p, log1pl},
       {"sin", sin, sinl},    {"cos", cos, cosl},    {"log10", log10, log10l},
       {"tan", tan, tanl},    {"asin", asin, asinl}, {"acos", acos, acosl},
       {"atan", atan, atanl}, {"sinh", sinh, sinhl}, {"cosh", cosh, coshl},
       {"tanh", tanh, tanhl}, {"erf", erf, erfl}};
  const Tensor ours = Tensor::from(x, device);
  for (const auto& [name, function, reference] : functions) {
    const std::vector<T> found = function(ours).template to_vector<T>();
    for (std::size_t i = 0; i < x.size() && !::testing::Test::HasFailure(); ++i)
      expect_within_units(found[i], T(reference(x[i])), 6, concat(name, " of ", x[i]));
  }

  std::vector<T> y = x;
  std::ranges::shuffle(y, std::mt19937(0));  // NOLINT(bugprone-random-generator-seed)
  const std::vector<T> angles = atan2(ours, Tensor::from(y, device)).template to_vector<T>();
  const std::vector<T> powers = pow(ours, Tensor::from(y, device)).template to_vector<T>();
  const std::vector<T> rests =
      remainder(abs(ours), Tensor::from(y, device) * 0 + 7).template to_vector<T>();
  for (std::size_t i = 0; i < x.size() && !::testing::Test::HasFailure(); ++i) {
    const std::string pair = concat(" of ", x[i], " and ", y[i]);
    expect_within_units(angles[i], T(atan2l(x[i], y[i])), 6, "atan2" + pair);
    expect_within_units(powers[i], T(powl(x[i], y[i])), 6 + std::min<double>(std::abs(y[i]), 1e3),
                        "pow" + pair);
    if (std::isfinite(y[i]))
      expect_within_units(rests[i], std::fmod(std::abs(x[i]), T(7)), 0, "remainder" + pair);
  }
}

TEST_F(Wgpu, FunctionsAreAccurateAtEveryMagnitude) {
  expect_accurate_functions<float>(device);
  if (computes_in_f64(device)) expect_accurate_functions<double>(device);
}

TEST_F(Wgpu, RandomNumbersAreTheCpus) {
  const auto draw = [](const Device& on) {
    manual_seed(5);
    return std::tuple(values_of(rand({5001}, on)), values_of(rand({33}, on, DType::kBF16)),
                      randint(INT64_MIN / 3, INT64_MAX, {99}, on).to_vector<std::int64_t>());
  };
  EXPECT_EQ(draw(device), draw(host));
}

TEST_F(Wgpu, ProductsAreRightAtTheEdgesOfTilesAndParts) {
  for (const auto& [rows, depth, columns] : std::vector<std::array<std::int64_t, 3>>{
           {1027, 19, 1030}, {9, 1500, 67}, {1, 40000, 3}, {64, 64, 64}, {3, 2100, 130}}) {
    SCOPED_TRACE(concat(rows, " x ", depth, " x ", columns));
    expect_as_on_host(
        {randn({rows, depth}, host), randn({depth, columns}, host)},
        [](const auto& in) { return matmul(in[0], in[1]); }, 1e-4);
    expect_as_on_host(
        {randn({depth, rows}, host), randn({columns, depth}, host)},
        [](const auto& in) { return matmul(in[0].transpose(), in[1].transpose()); }, 1e-4);
  }
}

TEST_F(Wgpu, LongFibersKeepTheirAccuracyAndTheirTies) {
  const Tensor x = rand({3, 300001}, host);
  expect_as_on_host({x}, [](const auto& in) { return mean(in[0], {1}); }, 1e-6);
  expect_as_on_host({x}, [](const auto& in) { return cumsum(in[0], 1); }, 2e-6);
  expect_as_on_host({x}, [](const auto& in) { return softmax(in[0], 1); }, 5e-6);
  const Tensor ties = randint(0, 5, {70001}, host);
  expect_as_on_host({ties}, [](const auto& in) { return argmax(in[0], 0); });
  expect_as_on_host({ties}, [](const auto& in) { return argsort(in[0], 0); });
}

TEST_F(Wgpu, WhatItCantHoldOrCountIsAnOrdinaryError) {
  const Tensor kept = arange(4, device);
  const std::unique_ptr<Backend> backend = load_plugin("wgpu").make_backend({{{"wgpu", 0}}});
  expect_error(ErrorKind::kOutOfMemory, "out of memory on wgpu:0",
               [&] { backend->allocate({}, std::uint64_t{1} << 48); });
  expect_error(ErrorKind::kUnsupported, "sum: on a wgpu device an op's tensor may span",
               [&] { sum(ones({1}, device).expand({3'000'000'000})); });
  expect_error(ErrorKind::kIndex, "gather: an axis of size 4 has no index 4294967297",
               [&] { gather(kept, 0, Tensor::from(Longs{0, (1LL << 32) + 1}, device)); });
  expect_error(ErrorKind::kUnsupported, "there is no wgpu:40", [] { Device::wgpu(40); });
  EXPECT_EQ(sum(kept).item<int>(), 6);
}

TEST_F(Wgpu, Float64IsMovedBitForBitEvenWhereItIsNotComputed) {
  const std::vector<double> values = {0x1p-1074, 0.1, -1e300};
  const Tensor x = Tensor::from(values, device);
  EXPECT_EQ(flip(where(ones({3}, device, DType::kBool), x, 1), {0}).to_vector<double>(),
            std::vector(values.rbegin(), values.rend()));
  if (computes_in_f64(device)) return;
  expect_error(ErrorKind::kUnsupported, "exp: wgpu:0 can store, move and convert", [&] { exp(x); });
}

TEST_F(Wgpu, Float64IsConvertedAsByTheProcessor) {
  std::vector<double> values = every_magnitude<double>();
  for (const float each : every_magnitude<float>()) {
    const double midpoint = (double(each) / 2) + (double(std::nextafter(each, 0.0F)) / 2);
    values.insert(values.end(), {midpoint, std::nextafter(midpoint, each), each * 0x1p-30});
  }
  const Floats narrow = values_of(Tensor::from(values, device).astype(DType::kF32));
  const std::vector<double> wide =
      Tensor::from(narrow, device).astype(DType::kF64).to_vector<double>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(same_bits<std::uint32_t>(std::isnan(values[i]) ? narrow[i] : float(values[i])),
              same_bits<std::uint32_t>(narrow[i]))
        << values[i];
    ASSERT_TRUE(std::isnan(values[i]) ? std::isnan(wide[i]) : wide[i] == narrow[i]) << values[i];
  }
  for (const DType to : {DType::kI64, DType::kU64, DType::kBool})
    expect_as_on_host({Tensor::from(values, host)},
                      [&](const auto& in) { return in[0].astype(to); });
}

TEST_F(Wgpu, AViewMovesBetweenAdaptersWithItsGradient) {
  if (wgpu_count() < 2) GTEST_SKIP() << "it needs two adapters";
  const Device second = Device::remote(wgpu_server().link(), {.index = 1});
  for (const auto& [from, to] :
       {std::pair(device, Device::wgpu(1)), std::pair(device_named("RemoteWgpu"), second)}) {
    const Tensor x = arange(6, from.with_autodiff(), DType::kF16).require_grad();
    const Tensor moved = x[Slice(1, {}, 2)].to_device(to);
    EXPECT_EQ(values_of(moved), (Floats{1, 3, 5}));
    EXPECT_EQ(values_of(sum(moved * moved).backward()[x]), (Floats{0, 2, 0, 6, 0, 10}));
  }
}

TEST_F(Wgpu, AQuotaHoldsOnAServer) {
  const LocalServer server({{"--memory=8MiB"}, "wgpu:0"});
  const Device remote = Device::remote(server.link());
  const Tensor kept = ones({1 << 20}, remote);
  expect_error(ErrorKind::kOutOfMemory, "of your 8.0 MiB",
               [&] { sum(ones({1 << 21}, remote)).item<float>(); });
  EXPECT_EQ(sum(kept).item<float>(), 1 << 20);
}

}  // namespace
}  // namespace teletensor::testing
