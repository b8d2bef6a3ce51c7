// These routines sort, gather and scatter.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

constexpr Index kFirstRun = 32;

// The int32 indices of a stable sort, in the shape of `x`. Each fiber's lie side by side. It is a
// merge sort, whose passes take O(log length) steps for each element.
Array sorted_order(Plan& plan, const Array& x, std::size_t axis, bool descending) {
  // The fibers along an expanded axis are all alike.
  Shape fibers = with_axis(x.sizes, axis, 1);
  for (std::size_t i = 0; i < x.rank(); ++i) fibers[i] = x.strides[i] == 0 ? 1 : fibers[i];
  const Walk kept = walk_of(fibers, {x.strides});
  const Index length = x.sizes[axis];
  const Shape sizes = {kept.count, length};
  const auto pass = [&](const char* kernel, const Array& to, const Array& from, Index run) {
    plan.add(kernel, x.dtype)
        .read("x", x)
        .read("order", from)
        .write("y", to)
        .walk("kept", kept, false)
        .integer("length", length)
        .integer("x_step", x.strides[axis])
        .integer("descending", descending ? 1 : 0)
        .integer("run", run)
        .for_each(to.count());
  };
  Array order = plan.scratch(DType::kI32, sizes);
  Array other = length > kFirstRun ? plan.scratch(DType::kI32, sizes) : Array();
  pass("sort_runs", order, {}, kFirstRun);
  for (Index run = kFirstRun; run < length; run *= 2) {
    std::swap(order, other);
    pass("merge_runs", order, other, run);
  }
  Shape strides = contiguous_strides(fibers);
  for (std::size_t i = 0; i < x.rank(); ++i) strides[i] *= fibers[i] == 1 ? 0 : length;
  return order.viewed(x.sizes, with_axis(strides, axis, 1));
}

Dispatch& checking_indices(Plan& plan, Dispatch& dispatch, Index size) {
  return dispatch.read("indices", plan.input(2))
      .write("fault", plan.fault(ErrorKind::kIndex, describe_bad_index(size)))
      .integer("size", size);
}

}  // namespace

void plan_op(ops::Argsort /*op*/, Plan& plan) {
  const Array order =
      sorted_order(plan, plan.input(0), plan.arguments().integer(1), plan.arguments().flag(3));
  convert(plan, plan.output(), order.viewed(plan.output().sizes, order.strides));
}

void plan_op(ops::Gather /*op*/, Plan& plan) {
  const Array x = plan.input(0);
  const Array y = plan.output();
  const std::size_t axis = plan.arguments().integer(1);
  checking_indices(plan, generate(plan, y.bits(), DType::kU64, "gather_element"), x.sizes[axis])
      .read("x", x.bits())
      .walk("places", walk_of(y.sizes, {with_axis(x.strides, axis, 0), plan.input(2).strides}))
      .integer("x_step", x.strides[axis])
      .for_each(y.count());
}

void plan_op(ops::Scatter /*op*/, Plan& plan) {
  const Array indices = plan.input(2);
  const bool adds = plan.arguments().flag(4);
  const Array y = adds ? plan.output() : plan.output().bits();
  const Array values = adds ? plan.input(3) : plan.input(3).bits();
  const std::size_t axis = plan.arguments().integer(1);
  convert(plan, plan.output(), plan.input(0));
  if (!indices.place) return;
  const Array order = sorted_order(plan, indices, axis, false);
  std::vector<Shape> starts = {y.strides, indices.strides, values.strides, order.strides};
  for (Shape& strides : starts) strides[axis] = 0;
  checking_indices(plan, plan.add("scatter_values", y.dtype), y.sizes[axis])
      .read("values", values)
      .read("order", order)
      .write("y", y)
      .walk("places", walk_of(indices.sizes, starts))
      .integer("length", indices.sizes[axis])
      .integer("inner", contiguous_strides(indices.sizes)[axis])
      .integer("indices_step", indices.strides[axis])
      .integer("values_step", values.strides[axis])
      .integer("y_step", y.strides[axis])
      .choose("ADDS", adds)
      .for_each(indices.count());
}

}  // namespace teletensor::wgpu
