#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

using Aten = const at::Tensor&;

Case over_axes(const char* name, DTypes dtypes, unsigned traits,
               Tensor (*ours)(const Tensor&, const Axes&, bool),
               at::Tensor (*theirs)(Aten, at::IntArrayRef, bool), double low = -2,
               double high = 2) {
  return {name, dtypes, traits, [=](Draw& draw) {
            const Shape shape = draw.shape();
            const Shape axes = draw.axes(shape);
            const Shape listed = axes.empty() ? draw.order(shape.size()) : axes;
            const bool keep = draw.flag();
            return Sample{{draw.values(shape, low, high)},
                          [=](Ours in) { return ours(in[0], axes, keep); },
                          [=](Theirs in) { return theirs(in[0], listed, keep); }};
          }};
}

template <class OurOp, class TheirOp>
Case along_axis(const char* name, DTypes dtypes, unsigned traits, OurOp ours, TheirOp theirs,
                double low = -2, double high = 2) {
  return {name, dtypes, traits, [=](Draw& draw) {
            const Shape shape = draw.shape();
            const std::int64_t axis = draw.axis(shape);
            const bool flag = draw.flag();
            return Sample{{draw.values(shape, low, high)},
                          [=](Ours in) { return ours(in[0], axis, flag); },
                          [=](Theirs in) { return theirs(in[0], axis, flag); }};
          }};
}

at::Tensor product(Aten x, at::IntArrayRef axes, bool keep) {
  if (axes.empty()) return x.prod();
  at::Tensor result = x;
  for (const std::int64_t axis : axes) result = result.prod(axis, true);
  return keep ? result : result.squeeze(axes);
}

// ATen's any and all give uint8 for uint8.
at::Tensor as_bool(Aten x) { return x.to(at::kBool); }

// A short fiber, since a long product overflows or vanishes. Some elements are exactly zero.
template <class OurOp, class TheirOp>
Case of_products(const char* name, OurOp ours, TheirOp theirs) {
  return {name, kCoreDTypes, kSums | kCoarse | kSpecialValues, [=](Draw& draw) {
            const Shape shape = draw.flavour == Flavour::kScalar
                                    ? Shape()
                                    : Shape{draw.batch(), draw.between(1, 4), draw.between(1, 4)};
            const std::int64_t axis = draw.axis(shape);
            const Shape axes = draw.axes(shape);
            const Shape listed = axes.empty() ? draw.order(shape.size()) : axes;
            const Drawn x = draw.values(shape, 0.6, 1.3);
            if (kFloats.contains(draw.dtype)) x.base.masked_fill_(x.base < 0.7, 0);
            return Sample{{x},
                          [=](Ours in) { return ours(in[0], axis, axes); },
                          [=](Theirs in) { return theirs(in[0], axis, listed); }};
          }};
}

}  // namespace

void add_reduction_cases(std::vector<Case>& cases) {
  using Axis = std::int64_t;
  using Own = const Tensor&;
  using List = at::IntArrayRef;
  cases.insert(
      cases.end(),
      {
          over_axes(
              "sum", kCoreDTypes, kSums | kSpecialValues, sum,
              [](Aten x, List axes, bool keep) { return x.sum(axes, keep); }, -1, 2),
          over_axes("mean", kFloats, kSpecialValues, mean,
                    [](Aten x, List axes, bool keep) { return x.mean(axes, keep); }),
          over_axes("max", kCoreDTypes, kSpecialValues, max, at::amax),
          over_axes("min", kCoreDTypes, kSpecialValues, min, at::amin),
          over_axes(
              "any", kCoreDTypes, kSpecialValues, any,
              [](Aten x, List axes, bool keep) { return at::any(as_bool(x), axes, keep); }, -0.11,
              0.11),
          over_axes("all", kCoreDTypes, kSpecialValues, all,
                    [](Aten x, List axes, bool keep) { return at::all(as_bool(x), axes, keep); }),
          over_axes(
              "var", kFloats, 0,
              [](Own x, const Axes& axes, bool keep) { return var(x, axes, keep, 0); },
              [](Aten x, List axes, bool keep) { return at::var(x, axes, at::Scalar(0), keep); }),
          over_axes("logsumexp", kFloats, kSpecialValues, logsumexp,
                    [](Aten x, List axes, bool keep) {
                      return at::logsumexp(x, x.dim() == 0 ? List({0}) : axes, keep);
                    }),
          of_products(
              "prod", [](Own x, Axis axis, const Shape& axes) { return prod(x, axes, axis < 0); },
              [](Aten x, Axis axis, List axes) { return product(x, axes, axis < 0); }),
          of_products(
              "cumprod", [](Own x, Axis axis, const Shape&) { return cumprod(x, axis); },
              [](Aten x, Axis axis, List) { return x.cumprod(axis); }),
          along_axis(
              "cumsum", kCoreDTypes, kSums | kCoarse | kSpecialValues,
              [](Own x, Axis axis, bool) { return cumsum(x, axis); },
              [](Aten x, Axis axis, bool) { return x.cumsum(axis); }),
          along_axis(
              "cummax", kCoreDTypes, kSpecialValues,
              [](Own x, Axis axis, bool) { return cummax(x, axis); },
              [](Aten x, Axis axis, bool) { return x.cummax(axis); }),
          along_axis(
              "cummin", kCoreDTypes, kSpecialValues,
              [](Own x, Axis axis, bool) { return cummin(x, axis); },
              [](Aten x, Axis axis, bool) { return x.cummin(axis); }),
          along_axis(
              "argmax", kNumbers, kSpecialValues,
              [](Own x, Axis axis, bool keep) { return argmax(x, axis, keep); },
              [](Aten x, Axis axis, bool keep) { return x.argmax(axis, keep); }),
          along_axis(
              "argmin", kNumbers, kSpecialValues,
              [](Own x, Axis axis, bool keep) { return argmin(x, axis, keep); },
              [](Aten x, Axis axis, bool keep) { return x.argmin(axis, keep); }),
          along_axis(
              "argmax_of_all", kNumbers, kSpecialValues,
              [](Own x, Axis, bool keep) { return argmax(x, {}, keep); },
              [](Aten x, Axis, bool keep) { return x.argmax({}, keep); }),
          along_axis(
              "sort", kCoreDTypes, kSpecialValues,
              [](Own x, Axis axis, bool down) { return sort(x, axis, down); },
              [](Aten x, Axis axis, bool down) {
                return at::sort(x.contiguous(), std::optional(true), axis, down);
              }),
          along_axis(
              "argsort", kCoreDTypes, kSpecialValues,
              [](Own x, Axis axis, bool down) { return argsort(x, axis, down); },
              [](Aten x, Axis axis, bool down) {
                return at::argsort(x.contiguous(), true, axis, down);
              }),
          along_axis(
              "softmax", kFloats, kSpecialValues,
              [](Own x, Axis axis, bool) { return softmax(x, axis); },
              [](Aten x, Axis axis, bool) { return x.softmax(axis); }, -5, 5),
          along_axis(
              "log_softmax", kFloats, kSpecialValues | kCoarse,
              [](Own x, Axis axis, bool) { return log_softmax(x, axis); },
              [](Aten x, Axis axis, bool) { return x.log_softmax(axis); }),
      });
  cases.push_back({"var_unbiased", kFloats, 0, [](Draw& draw) {
                     return Sample{
                         {draw.values({draw.batch(), 1 + draw.size()})},
                         [](Ours in) { return var(in[0], 1); },
                         [](Theirs in) { return at::var(in[0], 1, at::Scalar(1), false); }};
                   }});
  // ATen's topk breaks ties in no set order, so it gives the values, and its stable sort the
  // indices.
  cases.push_back(
      {"topk", kNumbers, kSpecialValues, [](Draw& draw) {
         const Shape shape = draw.shape(1);
         const Axis axis = draw.between(0, std::ssize(shape) - 1);
         const std::int64_t k = draw.between(0, shape[axis]);
         const bool largest = draw.flag();
         return Sample{
             {draw.values(shape)},
             [=](Ours in) { return topk(in[0], k, axis, largest); },
             [=](Theirs in) {
               const at::Tensor indices =
                   at::argsort(in[0].contiguous(), true, axis, largest).narrow(axis, 0, k);
               const at::Tensor values = in[0].gather(axis, indices);
               TORCH_CHECK(
                   at::allclose(values, std::get<0>(in[0].topk(k, axis, largest)), 0, 0, true));
               return std::tuple(values, indices);
             }};
       }});
}

}  // namespace teletensor::testing
