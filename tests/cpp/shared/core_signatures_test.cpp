// A server runs whatever passes an op's shape rule, so the rules must admit only what the kernels
// can run safely. This draws arbitrary arguments, and runs those that pass on memory of just the
// right size. AddressSanitizer makes it a sharp test.

#include <random>

#include "shared/backends/host/host_backend.h"
#include "shared/backends/plugin.h"
#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

// Mostly draws what earlier arguments had, since most rules want them to agree.
class Arbitrary {
 public:
  explicit Arbitrary(std::uint64_t seed) : random_(seed) {}

  Signature signature(const ops::OpInfo& op) {
    do {
      dtype_ = DType(below(13));
    } while (!op.dtypes.contains(dtype_));
    shape_.resize(below(6));
    for (std::int64_t& size : shape_) size = below(12) == 0 ? 0 : 1 + below(4);
    Signature drawn{.op = concat(ops::kPrefix, op.name), .seeded = op.seeded};
    std::istringstream parameters{std::string(op.parameters)};
    for (std::string type, name; parameters >> type >> name;)
      drawn.arguments.push_back(argument(type, name));
    if (op.name.starts_with("awq")) make_likely_awq(drawn.arguments);
    return drawn;
  }

  std::int64_t below(std::int64_t limit) { return std::int64_t(random_() % limit); }

 private:
  std::int64_t integer() {
    constexpr std::array<std::int64_t, 7> kOdd = {
        -1, 0, 70, INT32_MAX, std::int64_t{1} << 62, INT64_MAX, INT64_MIN};
    return below(12) == 0 ? kOdd[below(kOdd.size())] : below(3) == 0 ? below(4) : 1;
  }

  Shape sizes() {
    Shape found = shape_;
    if (below(6) == 0 && !found.empty())
      found.erase(found.begin(), found.begin() + below(std::ssize(found)) + below(2));
    for (std::int64_t& size : found) size = below(8) == 0 ? below(5) : size;
    return found;
  }

  Argument tensor(DType dtype, Access access = Access::kRead) {
    return shaped(dtype, sizes(), access);
  }

  Argument shaped(DType dtype, const Shape& shape, Access access = Access::kRead) {
    Shape strides = contiguous_strides(shape);
    const bool empty = count_elements(shape) == 0;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (below(5) == 0)
        strides[axis] = (empty || shape[axis] == 1) && below(2) == 0 ? INT64_MAX : below(7);
    }
    return {
        .kind = ArgumentKind::kTensor, .flags = {access}, .tensor = Layout(dtype, shape, strides)};
  }

  // Its three tensors would never fit together by chance.
  void make_likely_awq(std::vector<Argument>& arguments) {
    const std::int64_t groups = below(4);
    const std::int64_t inputs = (groups * below(4)) + (below(8) == 0 ? 1 : 0);
    const std::int64_t words = below(20);
    const std::array likely = {shaped(dtype_, {below(3), inputs}),
                               shaped(DType::kI32, {inputs, words}),
                               shaped(DType::kI32, {groups, words}),
                               shaped(below(2) == 0 ? dtype_ : DType::kF16, {groups, 8 * words})};
    const std::size_t skipped = arguments.back().tensor ? 0 : 1;
    for (std::size_t i = skipped; i < likely.size(); ++i) {
      if (below(12) != 0) arguments[i - skipped] = likely[i];
    }
  }

  Argument argument(const std::string& type, const std::string& name) {
    using enum ArgumentKind;
    if (type.ends_with('?') && below(2) == 0) return {};
    if (type == "number" || (type == "value" && below(4) == 0))
      return {below(2) == 0 ? kIntScalar : kReal};
    if (type == "int") return {.kind = kInteger, .integer = integer()};
    if (type == "bool") return {.kind = kBoolean, .integer = below(2)};
    if (type == "dtype")
      return {.kind = kDType, .dtype = below(2) == 0 ? dtype_ : DType(below(kDTypes.size()))};
    if (type == "data[]") return {.kind = kList, .elements = {tensor(dtype_), tensor(dtype_)}};
    if (type == "target") return tensor(dtype_, Access::kOverwrite);
    if ((name == "codes," || name == "absmax,") && below(4) != 0)
      return shaped(name == "codes," ? DType::kU8 : DType::kF32, {below(40)});
    if (type.starts_with("tensor"))
      return tensor(std::array{DType::kI64, DType::kBool, DType::kF32, DType::kU8}[below(4)]);
    if (type != "int[]") return tensor(dtype_);
    if (name.starts_with("shape") || name.starts_with("strides"))
      return {.kind = kIntegers, .integers = sizes()};
    Shape list(name.starts_with("axes") || below(10) == 0
                   ? below(3)
                   : std::max<std::int64_t>(std::ssize(shape_) - 2, 0));
    for (std::size_t i = 0; i < list.size(); ++i) {
      const bool like_shape = name.starts_with("size") && i + 2 < shape_.size() && below(4) != 0;
      list[i] = like_shape                                     ? shape_[i + 2]
                : name.starts_with("padding") && below(4) != 0 ? 0
                                                               : integer();
    }
    return {.kind = kIntegers, .integers = list};
  }

  std::mt19937_64 random_;
  DType dtype_ = DType::kF32;
  Shape shape_;
};

// False if the rule refuses it, or if it is valid but too large to run here.
bool run_if_admitted(Signature signature, Backend& backend, Arbitrary& arbitrary) {
  try {
    const ops::Layouts outputs = ops::infer(signature).outputs;
    if (!outputs.empty() && outputs[0].extent_bytes() > 100000) return false;
    signature.outputs.assign(outputs.begin(), outputs.end());
    signature.declares_outputs = true;
  } catch (const Error&) {
    return false;
  }
  EXPECT_EQ(Signature::decode(signature.encode()).describe(), signature.describe());
  Call call;
  std::vector<std::unique_ptr<Buffer>> buffers;
  for (const Argument* const argument : signature.operand_arguments()) {
    if (!argument->tensor) {
      call.operands.push_back(
          argument->kind == ArgumentKind::kReal
              ? Operand(std::array{0.5, -1e300, double(NAN)}[arbitrary.below(3)])
              : Operand(INT64_MIN * arbitrary.below(2)));
      continue;
    }
    std::string bytes(argument->tensor->extent_bytes(), '\0');
    const std::int64_t sparseness = 1 + (arbitrary.below(2) * 200);
    for (char& byte : bytes)
      byte = char(arbitrary.below(sparseness) == 0 ? arbitrary.below(256) : 0);
    Buffer* const buffer =
        bytes.empty() ? nullptr : buffers.emplace_back(backend.allocate({}, bytes.size())).get();
    if (buffer != nullptr) backend.write(*buffer, 0, bytes);
    call.operands.emplace_back(View{buffer});
  }
  try {
    backend.prepare(signature)->run(call);
    EXPECT_EQ(call.outputs.size(), signature.outputs.size());
  } catch (const Error& error) {
    EXPECT_TRUE(error.kind() == ErrorKind::kIndex ||
                (error.kind() == ErrorKind::kUnsupported && backend.devices()[0].kind == "wgpu") ||
                std::string_view(error.what()).ends_with("divided by 0"))
        << error.what() << " in " << signature.describe();
  }
  return true;
}

void run_arbitrary_calls(const std::vector<std::unique_ptr<Backend>>& backends) {
  const char* const chosen = std::getenv("TELETENSOR_TEST_SEED");
  Arbitrary arbitrary(std::hash<std::string>()(chosen != nullptr ? chosen : ""));
  for (const ops::OpInfo* const op : ops::all_ops()) {
    int ran = 0;
    for (int tries = 0; tries < 20000 && ran < 100; ++tries)
      ran += int(
          run_if_admitted(arbitrary.signature(*op), *backends[tries % backends.size()], arbitrary));
    EXPECT_GT(ran, 0) << op->name << " never passed its rule";
  }
}

TEST(CoreSignatures, WhateverPassesAShapeRuleRunsSafely) {
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(std::make_unique<host::HostBackend>());
  if (std::ranges::count(device_names(), "Cpu") > 0)
    backends.push_back(load_plugin("cpu").make_backend({}));
  run_arbitrary_calls(backends);
}

TEST(CoreSignatures, WhateverPassesAShapeRuleRunsSafelyOnCuda) {
  TT_SKIP_WITHOUT_GPU("Cuda");
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(load_plugin("cuda").make_backend({{{"cuda", 0}}}));
  run_arbitrary_calls(backends);
}

TEST(CoreSignatures, WhateverPassesAShapeRuleRunsSafelyOnRocm) {
  TT_SKIP_WITHOUT_GPU("Rocm");
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(load_plugin("rocm").make_backend({{{"rocm", 0}}}));
  run_arbitrary_calls(backends);
}

TEST(CoreSignatures, WhateverPassesAShapeRuleRunsSafelyOnWgpu) {
  TT_SKIP_WITHOUT_GPU("Wgpu");
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(load_plugin("wgpu").make_backend({{{"wgpu", 0}}}));
  run_arbitrary_calls(backends);
}

TEST(CoreSignatures, DeclaredResultsMustBeTheOps) {
  const Argument x{.kind = ArgumentKind::kTensor, .tensor = contiguous_layout(DType::kF32, {4})};
  host::HostBackend backend;
  const auto prepare = [&](const std::string& op, const std::vector<Argument>& arguments,
                           const Outputs& outputs) {
    backend.prepare(
        {.op = op, .arguments = arguments, .declares_outputs = true, .outputs = outputs});
  };
  expect_error(ErrorKind::kValue, "declared results",
               [&] { prepare("core::exp", {x}, {contiguous_layout(DType::kF32, {3})}); });
  expect_error(ErrorKind::kValue, "declared results", [&] { prepare("core::exp", {x}, {}); });
  expect_error(ErrorKind::kValue, "its arguments must be (data x)",
               [&] { prepare("core::exp", {x, x}, {x.tensor}); });
  expect_error(ErrorKind::kValue, "its arguments must be",
               [&] { prepare("core::add", {x}, {x.tensor}); });
  // Writing to a tensor that was passed for reading would get around the rules for failed ops.
  expect_error(ErrorKind::kValue, "its arguments must be",
               [&] { prepare("core::assign", {x, x}, {}); });
  expect_error(ErrorKind::kUnsupported, "there is no op aten::exp",
               [&] { prepare("aten::exp", {x}, {x.tensor}); });
}

}  // namespace
}  // namespace teletensor::testing
