#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

// The shape with those axes cut to size 1.
Shape collapsed(Shape shape, const Shape& axes) {
  for (const std::int64_t axis : axes) shape[axis] = 1;
  return shape;
}

std::int64_t count_along(const Shape& shape, const Shape& axes) {
  std::int64_t count = 1;
  for (const std::int64_t axis : axes) count *= shape[axis];
  return count;
}

Tensor kept(const Tensor& result, const Tensor& x, const Shape& axes, bool keep_axes) {
  return keep_axes ? result.reshape(collapsed(x.shape(), axes)) : result;
}

// `s.grad` and `s.y()` come with their axes kept.
using FoldGradient = Tensor (*)(const Saved& s, const Shape& axes);

Tensor fold(std::string_view op, const Tensor& x, const Axes& asked, bool keep_axes, unsigned uses,
            FoldGradient gradient) {
  const Shape axes = axes_of(op, x, asked);
  const Tensor result = record(
      op, Cost::kCostly, uses, {x},
      [op, axes](const Tensors& in) { return run(op, {in[0], axes}); },
      [axes, gradient](Saved s) {
        s.grad = s.grad.reshape(collapsed(s.shape(), axes));
        if (s.output.defined()) s.output = s.output.reshape(s.grad.shape());
        return Tensors{gradient(s, axes)};
      });
  return kept(result, x, axes, keep_axes);
}

Tensor summable(const Tensor& x) {
  return kFloats.contains(x.dtype()) || x.dtype() == DType::kU64 ? x : x.astype(DType::kI64);
}

Tensor extreme_gradient(const Saved& s, const Shape& axes) {
  const Tensor chosen = s.x() == s.y();
  return where(chosen, s.grad / sum(chosen, axes, true), 0);
}

// The product of all the others, without dividing by a zero.
Tensor product_gradient(const Saved& s, const Shape& axes) {
  const Tensor is_zero = s.x() == 0;
  const Tensor nonzero = where(is_zero, 1, s.x());
  const Tensor other_zeros = sum(is_zero, axes, true) - is_zero.astype(DType::kI64);
  return where(other_zeros > 0, 0, s.grad * prod(nonzero, axes, true) / nonzero);
}

Tensor sums_from_the_end(const Tensor& x, std::int64_t axis) {
  return flip(cumsum(flip(x, axis), axis), axis);
}

// Before the first zero it can divide. At that zero it needs the products without it, and after it
// the gradient is 0.
Tensor running_product_gradient(const Saved& s, std::int64_t axis) {
  const Tensor is_zero = s.x() == 0;
  const Tensor zeros_so_far = cumsum(is_zero, axis);
  const Tensor is_first_zero = is_zero & (zeros_so_far == 1);
  const Tensor skipping = cumprod(where(is_first_zero, 1, s.x()), axis);
  return where(zeros_so_far == 0, sums_from_the_end(s.grad * s.y(), axis) / s.x(),
               where(is_first_zero, sums_from_the_end(s.grad * skipping, axis), 0));
}

Tensor search(std::string_view op, const Tensor& x, std::optional<std::int64_t> axis,
              bool keep_axis) {
  const Shape axes = axes_of(op, x, axis ? Axes(*axis) : Axes());
  const Tensor fibers = axes.size() == 1 ? x.detach() : x.detach().flatten();
  return kept(run(op, {fibers, axes.size() == 1 ? axes[0] : 0}), x, axes, keep_axis);
}

ValuesAndIndices with_values(const Tensor& x, std::int64_t axis, const Tensor& indices) {
  const Tensor shaped = x.rank() == 0 && indices.numel() == 1 ? indices.reshape({}) : indices;
  return {gather(at_least_1d(x), axis, indices).reshape(shaped.shape()), shaped};
}

ValuesAndIndices running(std::string_view name, std::string_view op, const Tensor& x,
                         std::int64_t axis) {
  axis = axis_of(name, at_least_1d(x), axis);
  return with_values(x, axis, run(op, {at_least_1d(x), axis}));
}

Tensor order(std::string_view op, const Tensor& x, std::int64_t axis,
             std::optional<std::int64_t> count, bool descending) {
  const Tensor fibers = at_least_1d(x);
  axis = axis_of(op, fibers, axis);
  const std::int64_t taken = count.value_or(fibers.size(axis));
  require(taken >= 0 && taken <= fibers.size(axis), op, "can't take ", taken,
          " elements along axis ", axis, " of ", Described{x});
  return run("argsort", {fibers, axis, taken, descending});
}

}  // namespace

Tensor sum(const Tensor& x, const Axes& axes, bool keep_axes) {
  return fold("sum", summable(x), axes, keep_axes, ops::kNothing,
              [](const Saved& s, const Shape&) { return s.grad.expand(s.shape()); });
}

Tensor mean(const Tensor& x, const Axes& axes, bool keep_axes) {
  return fold("mean", x, axes, keep_axes, ops::kNothing, [](const Saved& s, const Shape& folded) {
    return (s.grad / count_along(s.shape(), folded)).expand(s.shape());
  });
}

Tensor prod(const Tensor& x, const Axes& axes, bool keep_axes) {
  return fold("prod", summable(x), axes, keep_axes, ops::kFirst, product_gradient);
}
Tensor max(const Tensor& x, const Axes& axes, bool keep_axes) {
  return fold("max", x, axes, keep_axes, ops::kEverything, extreme_gradient);
}
Tensor min(const Tensor& x, const Axes& axes, bool keep_axes) {
  return fold("min", x, axes, keep_axes, ops::kEverything, extreme_gradient);
}

Tensor any(const Tensor& x, const Axes& axes, bool keep_axes) {
  const Shape folded = axes_of("any", x, axes);
  if (x.numel() == 0) return sum(x.astype(DType::kBool), folded, keep_axes) != 0;
  return max(x.astype(DType::kBool), folded, keep_axes);
}

Tensor all(const Tensor& x, const Axes& axes, bool keep_axes) {
  return !any(!x, axes_of("all", x, axes), keep_axes);
}

Tensor var(const Tensor& x, const Axes& axes, bool keep_axes, std::int64_t correction) {
  require_floats("var", x);
  const Shape folded = axes_of("var", x, axes);
  const Tensor wide = widened(x);
  const double divisor = std::max(0.0, double(count_along(x.shape(), folded)) - double(correction));
  return (sum(square(wide - mean(wide, folded, true)), folded, keep_axes) / divisor)
      .astype(x.dtype());
}

Tensor logsumexp(const Tensor& x, const Axes& axes, bool keep_axes) {
  require_floats("logsumexp", x);
  const Shape folded = axes_of("logsumexp", x, axes);
  const Tensor wide = widened(x);
  if (x.numel() == 0) return log(sum(x, folded, keep_axes));
  const Tensor top = max(wide.detach(), folded, true);
  const Tensor shift = where(isinf(top), 0, top);
  const Tensor total = sum(exp(wide - shift), folded, keep_axes);
  return (log(total) + shift.reshape(total.shape())).astype(x.dtype());
}

Tensor argmax(const Tensor& x, std::optional<std::int64_t> axis, bool keep_axis) {
  return search("argmax", x, axis, keep_axis);
}
Tensor argmin(const Tensor& x, std::optional<std::int64_t> axis, bool keep_axis) {
  return search("argmin", x, axis, keep_axis);
}

Tensor cumsum(const Tensor& x, std::int64_t axis) {
  const Tensor fibers = at_least_1d(summable(x));
  axis = axis_of("cumsum", fibers, axis);
  return record(
             "cumsum", Cost::kCheap, ops::kNothing, {fibers},
             [axis](const Tensors& in) { return run("cumsum", {in[0], axis}); },
             [axis](const Saved& s) { return Tensors{sums_from_the_end(s.grad, axis)}; })
      .reshape(x.shape());
}

Tensor cumprod(const Tensor& x, std::int64_t axis) {
  const Tensor fibers = at_least_1d(summable(x));
  axis = axis_of("cumprod", fibers, axis);
  return record(
             "cumprod", Cost::kCheap, ops::kEverything, {fibers},
             [axis](const Tensors& in) { return run("cumprod", {in[0], axis}); },
             [axis](const Saved& s) { return Tensors{running_product_gradient(s, axis)}; })
      .reshape(x.shape());
}

ValuesAndIndices cummax(const Tensor& x, std::int64_t axis) {
  return running("cummax", "cum_argmax", x, axis);
}
ValuesAndIndices cummin(const Tensor& x, std::int64_t axis) {
  return running("cummin", "cum_argmin", x, axis);
}

Tensor argsort(const Tensor& x, std::int64_t axis, bool descending) {
  return order("argsort", x, axis, {}, descending).reshape(x.shape());
}

ValuesAndIndices sort(const Tensor& x, std::int64_t axis, bool descending) {
  return with_values(x, axis, order("sort", x, axis, {}, descending));
}

ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t axis, bool largest) {
  return with_values(x, axis, order("topk", x, axis, k, largest));
}

}  // namespace teletensor
