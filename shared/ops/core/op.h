// The core ops are teletensor's own: the C++ client calls them, and every backend runs them. Each
// is a struct in this folder with an `info`. The wire, validation, backends, tests and the op
// reference all read that.
#pragma once

#include <span>
#include <string_view>

#include "shared/base/error.h"
#include "shared/ops/signature.h"
#include "shared/tensor/shape.h"

namespace teletensor::ops {

inline constexpr std::string_view kPrefix = "core::";

// Kernels carry sizes and strides by value, and a GPU's launch has little room for them.
inline constexpr std::size_t kMaxCoreRank = 12;

// A call's arguments by position, once their kinds are known to match the op's parameters.
class Arguments {
 public:
  explicit Arguments(std::span<const Argument> arguments) : arguments_(arguments) {}

  std::size_t count() const { return arguments_.size(); }
  bool is_tensor(std::size_t i) const { return arguments_[i].kind == ArgumentKind::kTensor; }
  const Layout& tensor(std::size_t i) const { return arguments_[i].layout(); }
  const Shape& sizes(std::size_t i) const { return tensor(i).sizes(); }
  const std::vector<Argument>& list(std::size_t i) const { return arguments_[i].elements; }
  std::int64_t integer(std::size_t i) const { return arguments_[i].integer; }
  const Shape& integers(std::size_t i) const { return arguments_[i].integers; }
  bool flag(std::size_t i) const { return arguments_[i].integer != 0; }
  DType dtype(std::size_t i) const { return arguments_[i].dtype; }

  // Argument `i` as an axis of `of`, or an error.
  std::size_t axis(std::size_t i, const Layout& of) const;

 protected:
  std::span<const Argument> arguments_;
};

// The new tensors that an op returns. They are always contiguous.
using Layouts = std::vector<Layout>;

// What an op's gradient reads, and so what autodiff must keep or recompute.
enum Uses : std::uint8_t {
  kNothing = 0,
  kFirst = 1,
  kSecond = 2,
  kInputs = 15,
  kOutput = 16,
  kOther = 32,  // The gradient of each of the first two inputs reads the other one.
  kEverything = kInputs | kOutput,
};

struct OpInfo {
  std::string_view name;
  // "TYPE name" for each argument, with commas between. The types:
  //   data      a tensor of the op's dtype        data?    that, or none
  //   data[]    a list of those                   value    that, or a number
  //   target    that, which the op overwrites     number   travels beside the signature
  //   tensor    any tensor; `shape` checks it     tensor?  that, or none
  //   int, int[], bool, dtype                     constants
  // An op with no tensor of "its dtype" takes that from its `dtype` argument.
  std::string_view parameters;
  DTypes dtypes;
  // Throws for every call that the kernel could not run safely: a server relies on it.
  Layouts (*shape)(const Arguments&, DType);
  std::string_view summary;
  // The ATen op for the LibTorch backend to call with the same tensors, unless it has its own
  // recipe.
  std::string_view aten;
  Uses gradient_uses = kNothing;
  bool seeded = false;
};

template <class... Ops>
struct OpList {};

template <class... A, class... B>
constexpr OpList<A..., B...> operator+(OpList<A...> /*a*/, OpList<B...> /*b*/) {
  return {};
}

// For shape rules.
template <class... Parts>
void require(bool condition, const Parts&... why) {
  if (!condition) throw Error(ErrorKind::kValue, why...);
}
void require_dtype(const Layout& tensor, DTypes allowed, std::string_view role);

// "a float dtype", "int64".
std::string describe(DTypes dtypes);

}  // namespace teletensor::ops
