#include "tests/cpp/library/variants.h"

namespace teletensor::testing {

using sharding::Experts;
using sharding::Projection;

const std::vector<std::string>& variants() {
  static const std::vector<std::string> kVariants = {"Dense",         "Lora",       "Awq",
                                                     "AwqLora",       "Nf4",        "Nf4Window",
                                                     "Nf4WindowLora", "Selectable", "Mixed"};
  return kVariants;
}

Experts experts_of(const std::string& variant, const sharding::Ownership& ownership,
                   std::int64_t owner, std::uint64_t seed) {
  const Device host = Device::host();
  const std::int64_t all = ownership.experts();
  const std::int64_t first = ownership.first(owner);
  const std::int64_t count = ownership.count(owner);
  Generator generator(seed);
  const auto floats = [&](const Shape& shape) {
    return randn(shape, host, DType::kF32, generator) / 4;
  };
  const auto own = [&](const Tensor& x) { return x[Slice(first, first + count)].clone(); };
  const auto words = [&](const Shape& shape) {
    return randint(INT32_MIN, INT32_MAX, shape, host, DType::kI32, generator);
  };
  const auto base = [&](const std::string& kind, std::int64_t outputs,
                        std::int64_t inputs) -> Projection {
    if (kind.starts_with("Awq")) {
      return PackedTensor::awq(words({all, inputs, outputs / 8}),
                               words({all, inputs / 4, outputs / 8}),
                               floats({all, inputs / 4, outputs}) / 8)
          .narrow(first, count);
    }
    const Tensor weight = floats({all, outputs, inputs});
    if (!kind.starts_with("Nf4")) return own(weight);
    return PackedTensor::quantize_nf4(weight, kind == "Nf4" ? 64 : 70).narrow(first, count);
  };
  const auto projection = [&](const char* mixed, std::int64_t outputs, std::int64_t inputs,
                              bool selected) {
    Projection made = base(variant == "Mixed" ? mixed : variant, outputs, inputs);
    if (!variant.ends_with("Lora") && !(variant == "Selectable" && selected)) return made;
    made.add_adapter({.rank = 3, .alpha = 6});
    for (const nn::Parameter& part : made.parameters(nn::Selection::kAdapters))
      part.set(own(floats({all, part.shape()[1], part.shape()[2]})));
    return made;
  };
  return {ownership, owner, projection("Nf4Window", kInner, kHidden, true),
          projection("Dense", kInner, kHidden, false), projection("Awq", kHidden, kInner, true)};
}

std::vector<std::byte> bytes_of(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.numel() * info(tensor.dtype()).size_bytes);
  tensor.read_bytes(bytes);
  return bytes;
}

void expect_same_parameters(const nn::Module& found, const nn::Module& expected) {
  const auto ours = found.named_parameters();
  const auto theirs = expected.named_parameters();
  ASSERT_EQ(ours.size(), theirs.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    SCOPED_TRACE(theirs[i].name);
    const nn::Parameter& a = ours[i].parameter;
    const nn::Parameter& b = theirs[i].parameter;
    EXPECT_EQ(ours[i].name, theirs[i].name);
    EXPECT_EQ(a.role(), b.role());
    EXPECT_EQ(a.value().shape(), b.value().shape());
    EXPECT_EQ(a.value().dtype(), b.value().dtype());
    EXPECT_TRUE(bytes_of(a.value()) == bytes_of(b.value()));
  }
}

}  // namespace teletensor::testing
