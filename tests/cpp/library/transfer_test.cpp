// Every kind of tensor, in every autodiff context, between every two devices.

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using autodiff::Checkpointing;
using autodiff::Context;

// "Neighbour" is the other device of Remote's session, and "Stranger" is in a session of its own.
Device any_device(const std::string& name) {
  if (name == "Capture") return Device::capture();
  if (name == "Neighbour")
    return Device::remote(shared_server().link(), {.index = on_gpus() ? 0U : 1U});
  if (name == "Stranger") return Device::remote(shared_server().link(), {.own_session = true});
  return device_named(name);
}

std::vector<std::string> all_names() {
  std::vector<std::string> names = device_names();
  names.insert(names.end(), {"Neighbour", "Stranger", "Capture"});
  return names;
}

// A transposed slice, with values that every kind but bool holds exactly.
Tensor sample(const std::string& kind, const Device& device) {
  const Tensor entire = Tensor::from(Floats{9, 0, 6, 3, 9, 1, 4, 6}, {2, 4}, device);
  const Tensor typed = kind == "quantized" ? quantize(clamp(entire, 0, 6), {QuantFormat::kE2M1, 4})
                                           : entire.astype(kind == "float" ? DType::kBF16
                                                           : kind == "int" ? DType::kU16
                                                                           : DType::kBool);
  return typed[{Slice(), Slice(1, {})}].transpose();
}

Floats values_after_running(const Tensor& tensor) {
  const Tensor plain = tensor.is_quantized() ? dequantize(tensor) : tensor;
  return values_of(tensor.device().kind() == DeviceKind::kCapture
                       ? Graph::finish({plain}).on(Device::host())({})[0]
                       : plain);
}

class Transfer : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override { TT_SKIP_WITHOUT_GPU(std::get<0>(GetParam()) + std::get<1>(GetParam())); }

  bool one_backend() const {
    const auto session = [](const std::string& name) {
      return name == "Neighbour" ? "Remote" : name;
    };
    return session(std::get<0>(GetParam())) == session(std::get<1>(GetParam()));
  }

  // A part of the message, or nothing if the move is allowed.
  std::string refusal(const std::string& kind, const Context& context) const {
    if (from == to) return "";
    if (from.kind() == DeviceKind::kCapture) return "a captured tensor has no values";
    if (to.kind() == DeviceKind::kCapture && context.is_enabled()) return "it has autodiff enabled";
    if (one_backend() || (from.kind() == DeviceKind::kRemote && to.kind() == DeviceKind::kRemote))
      return "";
    const bool differentiable = kind == "float" || kind == "quantized";
    return differentiable && context.checkpointing() == Checkpointing::kCustom
               ? "a custom checkpointing rule can't cross backends"
               : "";
  }

  void check_gradient(const Tensor& source) const {
    const Tensor leaf = source.require_grad();
    const Tensor moved = leaf.to_device(to);
    const Tensor plain = moved.is_quantized() ? dequantize(moved) : moved;
    const Tensor gradient = sum(plain * plain).backward()[leaf];
    EXPECT_EQ(gradient.device(), from);
    EXPECT_EQ(values_of(gradient), (Floats{0, 2, 12, 8, 6, 12}));
  }

  void check_move(const std::string& kind, const Context& context) const {
    const Tensor source = sample(kind, from.with_autodiff(context));
    ASSERT_EQ(source.context(), context);
    if (const std::string why = refusal(kind, context); !why.empty()) {
      expect_error(ErrorKind::kUnsupported, why, [&] { source.to_device(to); });
      return;
    }
    // The target's own context must not take its place.
    const Tensor moved = source.to_device(
        to.kind() == DeviceKind::kCapture ? to : to.with_autodiff(Context::balanced()));
    EXPECT_EQ(moved.device(), to);
    EXPECT_EQ(moved.context(), context);
    EXPECT_EQ(moved.dtype(), source.dtype());
    EXPECT_EQ(moved.shape(), (Shape{3, 2}));
    EXPECT_EQ(moved.is_quantized(), kind == "quantized");
    EXPECT_EQ(values_after_running(moved),
              kind == "bool" ? (Floats{0, 1, 1, 1, 1, 1}) : (Floats{0, 1, 6, 4, 3, 6}));
    EXPECT_EQ(source[Slice(0, 0)].to_device(to).shape(), (Shape{0, 2}));
    if (context.is_enabled() && (kind == "float" || kind == "quantized")) check_gradient(source);
  }

  Device from = any_device(std::get<0>(GetParam()));
  Device to = std::get<0>(GetParam()) == std::get<1>(GetParam())
                  ? from
                  : any_device(std::get<1>(GetParam()));
};

TEST_P(Transfer, KeepsValuesAndContextOrIsRefused) {
  for (const Context& context :
       {Context(), Context::enabled(), Context::balanced(),
        Context::custom([](const autodiff::Step& step) { return step.cheap; })}) {
    if (from.kind() == DeviceKind::kCapture && context.is_enabled()) {
      expect_error(ErrorKind::kUnsupported, "a Capture device can't have autodiff",
                   [&] { from.with_autodiff(context); });
      continue;
    }
    for (const char* const kind : {"float", "int", "bool", "quantized"}) {
      SCOPED_TRACE(concat(kind, ", checkpointing ", int(context.checkpointing()), ", enabled ",
                          context.is_enabled()));
      check_move(kind, context);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Transfer,
                         ::testing::Combine(::testing::ValuesIn(all_names()),
                                            ::testing::ValuesIn(all_names())),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_to_" + std::get<1>(test.param);
                         });

TT_ON_EACH_DEVICE(Moves);

TEST_P(Moves, AQuantizedTensorCrossesAsItsBits) {
  // Every code, NaN's too, under scales that quantizing again could not find.
  const Device host = Device::host();
  const QuantizedParts parts{repeat(arange(256, host, DType::kU8), {256}),
                             linspace(-1, 7, 256, host),
                             {QuantFormat::kE4M3, 256}};
  const std::uint64_t before = device.stats().bytes_sent;
  const QuantizedParts back =
      quantized_parts(from_quantized_parts(parts, {256, 256}).to_device(device).to_device(host));
  EXPECT_EQ(values_of(back.packed), values_of(parts.packed));
  EXPECT_EQ(values_of(back.scales), values_of(parts.scales));
  EXPECT_EQ(back.scheme, parts.scheme);
  EXPECT_LT(device.stats().bytes_sent - before, 70000U);
}

TEST_P(Moves, ATensorOfManyPiecesArrivesWhole) {
  const Tensor source = arange((9 << 20) + 3, Device::host(), DType::kI32);
  EXPECT_EQ(source.to_device(device).to_device(Device::host()).to_vector<int>(),
            source.to_vector<int>());
}

TEST(MoveWithinAServer, NoValuesPassThroughTheClient) {
  const Device first = device_named("Remote");
  const DeviceStats before = first.stats();
  EXPECT_EQ(sum(ones({1 << 20}, first).to_device(any_device("Neighbour"))).item<int>(), 1 << 20);
  EXPECT_LT(first.stats().bytes_sent - before.bytes_sent, 2000U);
  EXPECT_LT(first.stats().bytes_received - before.bytes_received, 2000U);
}

}  // namespace
}  // namespace teletensor::testing
