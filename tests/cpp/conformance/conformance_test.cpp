// Runs every case on every device. Floats are compared with ATen in float64, and their gradients
// with both ATen's and finite differences. ATen has no arithmetic for uint16 to uint64, so those
// are compared with its int64 arithmetic, wrapped.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/autograd.h>

#include "shared/backends/libtorch/types.h"
#include "shared/ops/core/table.h"
#include "tests/cpp/conformance/case.h"
#include "tests/cpp/conformance/counting_backend.h"
#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using AtenTensors = std::vector<at::Tensor>;
using Tensors = std::vector<Tensor>;

const std::vector<Case>& all_cases() {
  static const std::vector<Case> kCases = [] {
    std::vector<Case> cases;
    for (const auto add :
         {add_creation_cases, add_elementwise_cases, add_reduction_cases, add_indexing_cases,
          add_neural_cases, add_packed_cases, add_window_cases})
      add(cases);
    return cases;
  }();
  return kCases;
}

bool is_beyond_aten(DType dtype) { return kUnsigned.contains(dtype) && dtype != DType::kU8; }

// Relative to the largest finite expected value, or to 1.
void expect_close(const at::Tensor& got, const at::Tensor& expected, double tolerance) {
  ASSERT_EQ(got.sizes(), expected.sizes());
  ASSERT_EQ(got.scalar_type(), expected.scalar_type());
  if (got.numel() == 0) return;
  const at::ScalarType wide = got.is_floating_point() ? at::kDouble : at::kLong;
  const at::Tensor a = got.to(wide).flatten();
  const at::Tensor b = expected.to(wide).flatten();
  const double scale = std::max(1.0, at::nan_to_num(b, 0, 0, 0).abs().max().item<double>());
  const at::Tensor agree =
      got.is_floating_point() ? at::isclose(a, b, 0, tolerance * scale, true) : a.eq(b);
  if (agree.all().item<bool>()) return;
  const auto first = agree.logical_not().nonzero()[0].item<std::int64_t>();
  FAIL() << "element " << first << " of " << got.sizes() << " is " << a[first].item() << ", not "
         << b[first].item();
}

// One sample, in one dtype.
class Trial {
 public:
  Trial(const Case& of, DType dtype, Flavour flavour, std::uint64_t seed)
      : case_(of),
        draw_(dtype, flavour, seed),
        sample_(of.draw(draw_)),
        random_(at::detail::createCPUGenerator(seed)) {}

  void check_values(const Device& device) const {
    expect_results([&] { return ours(bases_on(device)); });
  }

  // On a device that has no arithmetic for it, an op in float64 is either right or refused.
  void check_values_unless_refused(const Device& device) const {
    try {
      check_values(device);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kUnsupported) << error.what();
      EXPECT_NE(std::string_view(error.what()).find("float64"), std::string_view::npos);
    }
  }

  DType dtype() const { return draw_.dtype; }

  void check_capture() const {
    expect_results([&] {
      const Device recorder = Device::capture();
      // The first is an input, and the others are initial values.
      Tensors bases = bases_on(recorder);
      Tensors inputs;
      if (!bases.empty()) {
        inputs.push_back(from_aten(sample_.inputs[0].base, Device::host()));
        bases[0] = Graph::input(bases[0].shape(), recorder, bases[0].dtype());
      }
      return Graph::finish(ours(bases)).on(Device::host())(inputs);
    });
  }

  void check_gradients(const Device& device) {
    if (!kFloats.contains(draw_.dtype) || draw_.flavour == Flavour::kSpecial || !expected()) return;
    AtenTensors bases = bases_as(at::kDouble);
    AtenTensors leaves;
    for (std::size_t i = 0; i < bases.size(); ++i) {
      if (sample_.inputs[i].takes_dtype)
        leaves.push_back(bases[i] = bases[i].clone().requires_grad_());
    }
    at::Tensor loss;
    for (const at::Tensor& result : theirs(bases)) {
      weights_.push_back(
          at::randn(result.sizes(), random_).to(libtorch::to_aten(draw_.dtype)).to(at::kDouble));
      if (result.requires_grad())
        loss = (result * weights_.back()).sum() + (loss.defined() ? loss : at::zeros({}));
    }
    if (!loss.defined()) return;
    const AtenTensors wanted = torch::autograd::grad({loss}, leaves, {}, {}, false, true);
    const AtenTensors found = our_gradients(
        device, draw_.flag() ? autodiff::Context::balanced() : autodiff::Context::enabled());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      SCOPED_TRACE(concat("the gradient of input ", i));
      expect_close(found[i],
                   (wanted[i].defined() ? wanted[i] : at::zeros_like(leaves[i]))
                       .to(libtorch::to_aten(draw_.dtype)),
                   4 * tolerance());
      if (draw_.dtype == DType::kF64 && draw_.flavour != Flavour::kLarge &&
          (case_.traits & kNoDifferences) == 0)
        check_differences(device, i, found[i]);
    }
  }

 private:
  double tolerance() const {
    const double coarse = (case_.traits & kCoarse) != 0 ? 4 : 1;
    if (draw_.dtype == DType::kF64) return 1e-10;
    return coarse * (draw_.dtype == DType::kF16    ? 2e-3
                     : draw_.dtype == DType::kBF16 ? 1.6e-2
                                                   : 1e-5);
  }

  AtenTensors bases_as(at::ScalarType type) const {
    AtenTensors bases;
    for (const Drawn& input : sample_.inputs)
      bases.push_back(input.takes_dtype ? input.base.to(type) : input.base);
    return bases;
  }

  AtenTensors theirs(AtenTensors bases) const {
    for (std::size_t i = 0; i < bases.size(); ++i) bases[i] = sample_.inputs[i].view(bases[i]);
    return sample_.theirs(bases).all;
  }

  Tensors ours(Tensors bases) const {
    for (std::size_t i = 0; i < bases.size(); ++i) bases[i] = sample_.inputs[i].view(bases[i]);
    return sample_.ours(bases).all;
  }

  Tensors bases_on(const Device& device) const {
    Tensors bases;
    for (const Drawn& input : sample_.inputs) bases.push_back(from_aten(input.base, device));
    return bases;
  }

  // None if ATen refuses the call.
  std::optional<AtenTensors> expected() const try {
    const at::ScalarType own = libtorch::to_aten(draw_.dtype);
    const at::ScalarType stand_in = kFloats.contains(draw_.dtype) ? at::kDouble
                                    : is_beyond_aten(draw_.dtype) ? at::kUInt16
                                                                  : own;
    AtenTensors results = theirs(bases_as(stand_in == at::kUInt16 ? at::kLong : stand_in));
    // With uint8, ATen shows which results have their input's dtype.
    const AtenTensors types = stand_in == at::kUInt16 ? theirs(bases_as(at::kByte)) : results;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (types[i].scalar_type() == (stand_in == at::kUInt16 ? at::kByte : stand_in))
        results[i] = results[i].to(own);
    }
    return results;
  } catch (const c10::Error&) {
    return std::nullopt;
  }

  void expect_results(const std::function<Tensors()>& compute) const {
    const std::optional<AtenTensors> wanted = expected();
    if (!wanted) {
      EXPECT_TRUE(draw_.flavour == Flavour::kEmpty) << "ATen refused a sample that should be valid";
      EXPECT_THROW(compute(), Error) << "ATen refuses this";
      return;
    }
    const Tensors found = compute();
    ASSERT_EQ(found.size(), wanted->size());
    for (std::size_t i = 0; i < found.size(); ++i) {
      SCOPED_TRACE(concat("result ", i));
      // Our sums of uint64 stay uint64.
      const bool unsigned_sum = found[i].dtype() == DType::kU64 &&
                                (*wanted)[i].scalar_type() == at::kLong &&
                                (case_.traits & kSums) != 0;
      expect_close(to_aten(unsigned_sum ? found[i].astype(DType::kI64) : found[i]), (*wanted)[i],
                   tolerance());
    }
  }

  Tensor our_loss(const Tensors& bases, const Device& device) const {
    const DType wide = draw_.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
    Tensor loss = zeros({}, device, wide);
    const Tensors results = ours(bases);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (kFloats.contains(results[i].dtype()))
        loss = loss + sum(results[i].astype(wide) *
                          from_aten(weights_[i].to(libtorch::to_aten(wide)), device));
    }
    return loss;
  }

  AtenTensors our_gradients(const Device& device, const autodiff::Context& context) const {
    Tensors bases = bases_on(device.with_autodiff(context));
    Tensors leaves;
    for (std::size_t i = 0; i < bases.size(); ++i) {
      if (sample_.inputs[i].takes_dtype) leaves.push_back(bases[i] = bases[i].require_grad());
    }
    const autodiff::Gradients gradients = our_loss(bases, device).backward();
    AtenTensors found;
    for (const Tensor& leaf : leaves)
      found.push_back(to_aten(gradients.contains(leaf) ? gradients[leaf] : zeros_like(leaf)));
    return found;
  }

  // The slope of the loss in a random direction.
  void check_differences(const Device& device, std::size_t leaf, const at::Tensor& gradient) {
    constexpr double kStep = 1e-6;
    if (gradient.numel() == 0) return;
    std::size_t input = 0;
    while (!sample_.inputs[input].takes_dtype || leaf-- > 0) ++input;
    const at::Tensor direction = at::randn(gradient.sizes(), random_, at::kDouble);
    const auto loss_at = [&](double distance) {
      Tensors bases = bases_on(device);
      bases[input] = from_aten(sample_.inputs[input].base + (direction * distance), device);
      return our_loss(bases, device).item<double>();
    };
    const auto slope = (gradient * direction).sum().item<double>();
    EXPECT_NEAR(slope, (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep),
                1e-5 * (1 + std::abs(slope)));
  }

  const Case& case_;
  Draw draw_;
  Sample sample_;
  at::Generator random_;
  AtenTensors weights_;  // The loss is the sum of each result times its weights.
};

// TELETENSOR_TEST_SEED draws other samples.
void each_trial(const Case& of, const std::function<void(Trial&)>& check, bool with_large = true) {
  const char* const chosen = std::getenv("TELETENSOR_TEST_SEED");
  std::mt19937_64 seeds(std::hash<std::string>()(of.name + (chosen != nullptr ? chosen : "")));
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    const auto dtype = DType(i);
    if (!of.dtypes.contains(dtype)) continue;
    using enum Flavour;
    std::vector flavours = {kPlain, kStrided, kExpanded, kEmpty, kScalar};
    if (dtype == DType::kF32 || dtype == DType::kF64)
      flavours.insert(flavours.end(), {kPlain, kStrided, kStrided, kExpanded});
    if (kFloats.contains(dtype) && (of.traits & kSpecialValues) != 0)
      flavours.insert(flavours.end(), 2, kSpecial);
    const bool large = dtype == DType::kF32 || dtype == DType::kI32 ||
                       (dtype == DType::kF64 && (of.traits & kCoarse) != 0) ||
                       (dtype == DType::kBF16 && (of.traits & kSums) == 0);
    if (with_large && large) flavours.insert(flavours.end(), dtype == DType::kF32 ? 2 : 1, kLarge);
    for (const Flavour flavour : flavours) {
      const std::uint64_t seed = seeds();
      SCOPED_TRACE(
          concat(of.name, " in ", dtype, ", flavour ", int(flavour), ", sample seed ", seed));
      Trial trial(of, dtype, flavour, seed);
      ASSERT_NO_THROW(check(trial));
      if (::testing::Test::HasFailure()) return;
    }
  }
}

class Conformance : public ::testing::TestWithParam<std::tuple<std::size_t, std::string>> {};

TEST_P(Conformance, AgreesWithAten) {
  const Case& of = all_cases()[std::get<0>(GetParam())];
  const std::string name = std::get<1>(GetParam());
  TT_SKIP_WITHOUT_GPU(name);
  if (name == "Capture") {
    each_trial(
        of,
        [&](Trial& trial) {
          (of.traits & kReadsBack) != 0 ? trial.check_values(Device::host())
                                        : trial.check_capture();
        },
        false);
    return;
  }
  each_trial(
      of,
      [device = device_named(name), has_f64 = computes_in_f64(device_named(name))](Trial& trial) {
        if (trial.dtype() == DType::kF64 && !has_f64)
          return trial.check_values_unless_refused(device);
        trial.check_values(device);
        trial.check_gradients(device);
      },
      !name.starts_with("Remote"));
}

std::vector<std::string> devices_and_capture() {
  std::vector<std::string> names = device_names();
  names.emplace_back("Capture");
  return names;
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::Combine(::testing::Range<std::size_t>(0, all_cases().size()),
                                            ::testing::ValuesIn(devices_and_capture())),
                         [](const auto& test) {
                           return all_cases()[std::get<0>(test.param)].name + "_on_" +
                                  std::get<1>(test.param);
                         });

TEST(OpTable, EveryOpIsRunByACase) {
  const Device counting = Device::plugin("counting");
  for (const Case& of : all_cases()) {
    for (std::uint64_t seed = 0; seed < 4; ++seed) {
      Trial trial(of, of.dtypes.contains(DType::kF32) ? DType::kF32 : DType::kI32, Flavour::kPlain,
                  seed);
      trial.check_values(counting);
      trial.check_gradients(counting);
    }
  }
  for (const ops::OpInfo* const op : ops::all_ops()) {
    EXPECT_TRUE(counted_ops().contains(concat(ops::kPrefix, op->name)))
        << op->name << " has no conformance case";
  }
}

}  // namespace
}  // namespace teletensor::testing
