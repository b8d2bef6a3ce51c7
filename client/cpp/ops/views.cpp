// Views: new shapes, strides and offsets on the same memory. No device hears of them.

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

// Edits a copy of a tensor's state.
using Edit = std::function<void(TensorState&)>;

Tensor edited(const Tensor& x, const Edit& edit) {
  TensorState state = untracked(x);
  edit(state);
  return Internals::make(std::move(state));
}

Tensor view(std::string_view op, const Tensor& x, Edit edit, Backward backward) {
  if (!is_recorded(x)) return edited(x, edit);
  return record(
      op, Cost::kCheap, ops::kNothing, {x},
      [edit = std::move(edit)](const Tensors& in) { return edited(in[0], edit); },
      std::move(backward));
}

// The strides that show the same elements in a new shape, if there are any.
std::optional<Shape> strides_for(const TensorState& from, const Shape& shape) {
  if (is_contiguous(from.shape, from.strides)) return contiguous_strides(shape);
  Shape strides(shape.size());
  auto old_axis = std::ssize(from.shape);
  // Both shapes are consumed from the back. `run` is what remains of an evenly spaced run of
  // elements.
  std::int64_t run = 1;
  std::int64_t stride = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    while (run % shape[axis] != 0) {
      if (from.shape[--old_axis] == 1) continue;
      if (run == 1) stride = from.strides[old_axis];
      if (from.strides[old_axis] != stride * run) return std::nullopt;
      run *= from.shape[old_axis];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    run /= shape[axis];
  }
  return strides;
}

Shape resolved(const Tensor& x, Shape shape) {
  const Shape asked = shape;
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  const std::int64_t given = naming("reshape", [&] { return count_elements(shape); });
  const bool fits = open == shape.end() ? given == x.numel() : given > 0 && x.numel() % given == 0;
  require(fits, "reshape", Described{x}, " has ", x.numel(), " elements, which don't make ",
          Listed{asked});
  if (open != shape.end()) *open = x.numel() / given;
  return shape;
}

// A slice with a positive step. `reversed` says that the one asked for runs the other way.
struct Range {
  Range(const Slice& slice, std::int64_t size) : reversed(slice.step < 0) {
    require(slice.step != 0, "slice", "the step can't be 0");
    const std::int64_t low = reversed ? -1 : 0;
    const std::int64_t high = low + size;
    const auto place = [&](std::optional<std::int64_t> end, std::int64_t open) {
      return end ? std::clamp(*end < 0 ? *end + size : *end, low, high) : open;
    };
    first = place(slice.start, reversed ? high : low);
    const std::int64_t stop = place(slice.stop, reversed ? low : high);
    const std::int64_t distance = reversed ? first - stop : stop - first;
    if (distance <= 0) {
      first = 0;
      return;
    }
    step = std::abs(std::clamp(slice.step, -distance, distance));
    count = ((distance - 1) / step) + 1;
    if (reversed) first -= (count - 1) * step;
  }

  bool reversed;
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t step = 1;
};

// A subscript, as a view and the axes of that view to reverse.
struct Selection {
  Selection(const Tensor& x, const std::vector<Subscript>& items) : state(untracked(x)) {
    const auto count = [&]<class... Kinds>() {
      return std::ranges::count_if(
          items, [](const Subscript& s) { return (std::holds_alternative<Kinds>(s.item) || ...); });
    };
    const std::int64_t unnamed = x.rank() - count.operator()<std::int64_t, Slice>();
    if (unnamed < 0) throw Error(ErrorKind::kIndex, "index: too many subscripts for ", describe(x));
    require(count.operator()<Ellipsis>() <= 1, "index", "a subscript can have only one ellipsis");
    std::int64_t axis = 0;
    for (const auto& [item] : items) {
      if (const auto* const position = std::get_if<std::int64_t>(&item)) {
        take(axis, *position);
      } else if (const auto* const slice = std::get_if<Slice>(&item)) {
        narrow(axis++, *slice);
      } else if (std::holds_alternative<Ellipsis>(item)) {
        axis += unnamed;
      } else {
        state.shape.insert(state.shape.begin() + axis, 1);
        state.strides.insert(state.strides.begin() + axis++, 1);
      }
    }
  }

  void take(std::int64_t axis, std::int64_t position) {
    const std::int64_t size = state.shape[axis];
    if (position < -size || position >= size)
      throw Error(ErrorKind::kIndex, "index: ", describe_bad_index(size), " ", position);
    state.offset += (position < 0 ? position + size : position) * state.strides[axis];
    state.shape = without_axis(state.shape, axis);
    state.strides = without_axis(state.strides, axis);
  }

  void narrow(std::int64_t axis, const Slice& slice) {
    const Range range(slice, state.shape[axis]);
    state.offset += range.first * state.strides[axis];
    state.shape[axis] = range.count;
    state.strides[axis] *= range.step;
    if (range.reversed) reversed.push_back(axis);
  }

  Tensor ascending() const { return Internals::make(state); }
  Tensor in_order(const Tensor& values) const {
    return reversed.empty() ? values : flip(values, reversed);
  }

  TensorState state;
  Shape reversed;
};

void assign_at(const Tensor& x, const std::vector<Subscript>& items, const Tensor& values) {
  const Selection selection(x, items);
  const Tensor target = selection.ascending();
  target.copy_from(is_number(values) ? values : selection.in_order(values.expand(target.shape())));
}

}  // namespace

Tensor Tensor::at(const std::vector<Subscript>& items) const {
  const auto forward = [items](const Tensors& in) {
    const Selection selection(in[0], items);
    return selection.in_order(selection.ascending());
  };
  if (!is_recorded(*this)) return forward({*this});
  return record("index", Cost::kCheap, ops::kNothing, {*this}, forward, [items](const Saved& s) {
    const Tensor entire = zeros(s.shape(), s.grad.device(), s.grad.dtype());
    assign_at(entire, items, s.grad);
    return Tensors{entire};
  });
}

Tensor slice_assign(const Tensor& x, const std::vector<Subscript>& items, const Value& values) {
  const Tensor source = converted("slice_assign", Internals::tensor(values), x.dtype());
  const Shape shape = Selection(x, items).state.shape;
  if (!is_number(source)) {
    naming("slice_assign",
           [&] { return broadcast_strides(source.shape(), source.strides(), shape); });
    require(source.device() == x.device(), "slice_assign", "its tensors are on different devices, ",
            x.device(), " and ", source.device(), "; move one with to_device");
  }
  return record(
      "slice_assign", Cost::kCostly, ops::kNothing, {x, source},
      [items](const Tensors& in) {
        const Tensor& stronger = is_stronger(in[1].context(), in[0].context()) ? in[1] : in[0];
        const Tensor result = in[0].with_context(stronger.context()).clone();
        assign_at(result, items, in[1]);
        return result;
      },
      [items](const Saved& s) {
        return Tensors{s.wants(0) ? slice_assign(s.grad, items, 0) : Tensor(),
                       s.wants(1) ? s.grad.at(items) : Tensor()};
      });
}

Tensor Tensor::slice(std::int64_t axis, Slice range) const {
  std::vector<Subscript> items(axis_of("slice", *this, axis) + 1, Slice());
  items.back() = range;
  return at(items);
}

Tensor detail::reinterpreted(const Tensor& x, DType dtype) {
  const std::int64_t from = info(x.dtype()).size_bytes;
  const std::int64_t to = info(dtype).size_bytes;
  require(to <= from && !x.is_quantized(), "reinterpret", Described{x}, " can't be taken as ",
          dtype);
  return edited(x.detach().contiguous(), [&](TensorState& state) {
    state.shape = {x.numel() * (from / to)};
    state.strides = {1};
    state.offset *= from / to;
    state.dtype = dtype;
  });
}

Tensor Tensor::reshape(Shape shape) const {
  shape = resolved(*this, std::move(shape));
  if (shape == this->shape()) return *this;
  std::optional<Shape> strides = strides_for(state_of(*this), shape);
  if (!strides) return clone().reshape(std::move(shape));
  return view(
      "reshape", *this,
      [shape = std::move(shape), strides = std::move(*strides)](TensorState& state) {
        state.shape = shape;
        state.strides = strides;
      },
      [](const Saved& s) { return Tensors{s.grad.reshape(s.shape())}; });
}

Tensor Tensor::flatten(std::int64_t first_axis, std::int64_t last_axis) const {
  const Tensor x = at_least_1d(*this);
  const auto first = x.shape().begin() + axis_of("flatten", x, first_axis);
  const auto last = x.shape().begin() + axis_of("flatten", x, last_axis) + 1;
  require(first < last, "flatten", "axis ", first_axis, " comes after axis ", last_axis);
  Shape flat(x.shape().begin(), first);
  flat.push_back(count_elements({first, last}));
  flat.insert(flat.end(), last, x.shape().end());
  return x.reshape(std::move(flat));
}

Tensor Tensor::squeeze(std::int64_t axis) const {
  axis = axis_of("squeeze", *this, axis);
  require(size(axis) == 1, "squeeze", "axis ", axis, " of ", Described{*this},
          " doesn't have size 1");
  return reshape(without_axis(shape(), axis));
}

Tensor Tensor::unsqueeze(std::int64_t axis) const {
  Shape larger = shape();
  larger.insert(larger.begin() + axis_of("unsqueeze", *this, axis, 1), 1);
  return reshape(std::move(larger));
}

Tensor Tensor::permute(const Shape& axes) const {
  require(std::ssize(axes) == rank(), "permute", Listed{axes}, " is not an order of the axes of ",
          Described{*this});
  axes_of("permute", *this, axes);
  Shape sizes(axes.size());
  Shape steps(axes.size());
  Shape inverse(axes.size());
  for (std::int64_t to = 0; to < rank(); ++to) {
    const std::int64_t from = axis_of("permute", *this, axes[to]);
    sizes[to] = shape()[from];
    steps[to] = strides()[from];
    inverse[from] = to;
  }
  return view(
      "permute", *this,
      [sizes = std::move(sizes), steps = std::move(steps)](TensorState& state) {
        state.shape = sizes;
        state.strides = steps;
      },
      [inverse = std::move(inverse)](const Saved& s) { return Tensors{s.grad.permute(inverse)}; });
}

Tensor Tensor::transpose(std::int64_t first, std::int64_t second) const {
  Shape axes = axes_of("transpose", *this, {});
  std::swap(axes[axis_of("transpose", *this, first)], axes[axis_of("transpose", *this, second)]);
  return permute(axes);
}

Tensor Tensor::expand(Shape shape) const {
  for (std::int64_t back = 1; back <= std::min<std::int64_t>(rank(), std::ssize(shape)); ++back) {
    if (shape[shape.size() - back] == -1) shape[shape.size() - back] = size(-back);
  }
  if (shape == this->shape()) return *this;
  Shape steps = naming("expand", [&] {
    count_elements(shape);
    return broadcast_strides(this->shape(), strides(), shape);
  });
  return view(
      "expand", *this,
      [shape = std::move(shape), steps = std::move(steps)](TensorState& state) {
        state.shape = shape;
        state.strides = steps;
      },
      [](const Saved& s) { return Tensors{s.grad}; });
}

Tensor Tensor::unfold(std::int64_t axis, std::int64_t size, std::int64_t step) const {
  axis = axis_of("unfold", *this, axis);
  const std::int64_t length = shape()[axis];
  require(size >= 0 && size <= length && step > 0, "unfold", "axis ", axis, " of ",
          Described{*this}, " has no windows of ", size, " with a step of ", step);
  const std::int64_t count = ((length - size) / step) + 1;
  step = std::min(step, length + 1);
  return view(
      "unfold", *this,
      [=](TensorState& state) {
        state.shape[axis] = count;
        state.shape.push_back(size);
        state.strides.push_back(state.strides[axis]);
        naming("unfold", [&] {
          state.strides[axis] = checked_multiply(state.strides[axis], step);
          return count_elements(state.shape);
        });
      },
      [=](const Saved& s) {
        const Device device = s.grad.device();
        const Tensor places = (arange(count, device) * step).unsqueeze(1) + arange(size, device);
        // Each window's elements come right after its own axis, as `select` would have them.
        Shape order = axes_of("unfold", s.grad, {});
        std::rotate(order.begin() + axis + 1, order.end() - 1, order.end());
        return Tensors{select_assign(zeros(s.shape(), device, s.grad.dtype()), axis, places,
                                     s.grad.permute(order), Combine::kAdd)};
      });
}

}  // namespace teletensor
