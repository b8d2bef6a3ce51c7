// A conformance case draws random calls of one public op, each with the ATen call that must agree.
#pragma once

#include <ATen/ATen.h>

#include <random>

#include "shared/tensor/dtype.h"
#include "teletensor/teletensor.h"

namespace teletensor::testing {

using Ours = const std::vector<Tensor>&;
using Theirs = const std::vector<at::Tensor>&;

// An input: contiguous values, and a view of them that both libraries can take.
struct Drawn {
  template <class AnyTensor>
  AnyTensor view(AnyTensor x) const {
    for (std::size_t axis = 0; axis < steps.size(); ++axis) {
      if constexpr (std::is_same_v<AnyTensor, Tensor>) {
        if (steps[axis] > 1) x = x.slice(axis, {1, {}, steps[axis]});
      } else {
        if (steps[axis] > 1) x = x.slice(axis, 1, {}, steps[axis]);
      }
    }
    return x.permute(order).expand(shape);
  }

  at::Tensor base;
  Shape steps;
  Shape order;
  Shape shape;
  // Whether it has the dtype under test, rather than being indices or a mask.
  bool takes_dtype = false;
};

// Either library's results, from one tensor or several.
template <class AnyTensor>
struct Results {
  Results(AnyTensor one) : all{std::move(one)} {}
  Results(std::vector<AnyTensor> several) : all(std::move(several)) {}
  Results(const std::tuple<AnyTensor, AnyTensor>& pair)
      : all{std::get<0>(pair), std::get<1>(pair)} {}
  Results(const ValuesAndIndices& pair)
    requires std::same_as<AnyTensor, Tensor>
      : all{pair.values, pair.indices} {}

  std::vector<AnyTensor> all;
};

struct Sample {
  std::vector<Drawn> inputs;
  std::function<Results<Tensor>(Ours)> ours;
  std::function<Results<at::Tensor>(Theirs)> theirs;
};

enum class Flavour : std::uint8_t {
  kPlain,
  kStrided,
  kExpanded,
  kLarge,
  kEmpty,
  kScalar,
  kSpecial
};

class Draw {
 public:
  Draw(DType under_test, Flavour kind, std::uint64_t seed)
      : dtype(under_test), flavour(kind), random_(seed) {}

  // Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  bool flag() { return between(0, 1) == 1; }
  // From the front or from the back.
  std::int64_t axis(const Shape& shape);
  // Distinct; possibly none.
  Shape axes(const Shape& shape);
  Shape order(std::size_t rank);
  // Small; for kLarge, long enough for vectors and their remainders.
  std::int64_t size() { return between(1, flavour == Flavour::kLarge ? 70 : 5); }
  // For kEmpty it is 0.
  std::int64_t batch() { return flavour == Flavour::kEmpty ? 0 : between(1, 3); }
  // For kEmpty one size is 0, and for kLarge one is enough for several threads.
  Shape shape(std::int64_t least_rank = 0);
  // One that broadcasts to it.
  Shape narrower(Shape shape);

  // For integer dtypes the range is ten times as wide. kSpecial mixes in NaN, infinities and zeros.
  Drawn values(const Shape& shape, double low = -2, double high = 2);
  Drawn indices(const Shape& shape, std::int64_t limit);
  Drawn mask(const Shape& shape);
  // As they are.
  static Drawn given(const at::Tensor& values);

  const DType dtype;
  const Flavour flavour;

 private:
  Drawn viewed(const Shape& shape, at::ScalarType type, const std::function<double()>& next);

  std::mt19937_64 random_;
};

enum Traits : std::uint8_t {
  kSpecialValues = 1,  // It is also checked with NaN and infinities.
  kReadsBack = 2,      // So it can't be captured.
  kCoarse = 4,         // Its results round many times in 16 bits, or its gradients do.
  kNoDifferences = 8,  // Its gradient is by convention, and is checked against ATen's alone.
  kSums = 16,          // It adds or multiplies along an axis.
};

struct Case {
  std::string name;
  DTypes dtypes;
  unsigned traits;
  std::function<Sample(Draw&)> draw;
};

void add_elementwise_cases(std::vector<Case>& cases);
void add_creation_cases(std::vector<Case>& cases);
void add_reduction_cases(std::vector<Case>& cases);
void add_indexing_cases(std::vector<Case>& cases);
void add_neural_cases(std::vector<Case>& cases);
void add_packed_cases(std::vector<Case>& cases);
void add_window_cases(std::vector<Case>& cases);

// Between the two libraries, by way of plain bytes.
Tensor from_aten(const at::Tensor& values, const Device& device);
at::Tensor to_aten(const Tensor& tensor);

}  // namespace teletensor::testing
