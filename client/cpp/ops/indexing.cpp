#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

// Longer lists are joined in stages, which keeps each call far inside the limits of the wire.
constexpr std::ptrdiff_t kMaxParts = 1024;

Tensor join(const Tensors& parts, std::int64_t axis) {
  if (std::ssize(parts) > kMaxParts) {
    const auto middle = parts.begin() + (std::ssize(parts) / 2);
    return join({join({parts.begin(), middle}, axis), join({middle, parts.end()}, axis)}, axis);
  }
  Shape lengths;
  for (const Tensor& part : parts) lengths.push_back(axis < part.rank() ? part.size(axis) : 0);
  return record(
      "concatenate", Cost::kCheap, ops::kNothing, parts,
      [axis](const Tensors& in) { return run("concatenate", {in, axis}); },
      [axis, lengths](const Saved& s) {
        Tensors gradients;
        std::int64_t start = 0;
        for (const std::int64_t length : lengths) {
          gradients.push_back(s.grad.slice(axis, {start, start + length}));
          start += length;
        }
        return gradients;
      });
}

// What `select` and `select_assign` hand to gather and scatter.
struct Slices {
  Slices(std::string_view op, const Tensor& x, std::int64_t asked_axis, const Tensor& asked)
      : axis(axis_of(op, x, asked_axis)), shape(without_axis(x.shape(), axis)) {
    shape.insert(shape.begin() + axis, asked.shape().begin(), asked.shape().end());
    indices = as_indices(op, asked)
                  .reshape(with_axis(Shape(x.rank(), 1), axis, asked.numel()))
                  .expand(with_axis(x.shape(), axis, asked.numel()));
  }

  std::int64_t axis;
  Shape shape;  // Of the selection.
  Tensor indices;
};

Tensor pad_axis(const Tensor& x, std::int64_t axis, Padding width, PadMode mode, Number value) {
  const std::int64_t size = x.size(axis);
  const std::int64_t padded =
      naming("pad", [&] { return checked_add(checked_add(size, width.before), width.after); });
  require(padded >= 0 && std::min(width.before, width.after) >= -size, "pad",
          "it can't crop more than axis ", axis, " of ", Described{x}, " has");
  if (mode == PadMode::kConstant) {
    const auto margin = [&](std::int64_t length) {
      return full({}, value, x.device(), x.dtype())
          .expand(with_axis(x.shape(), axis, std::max<std::int64_t>(length, 0)));
    };
    const Tensor middle = x.slice(axis, {std::max<std::int64_t>(-width.before, 0),
                                         size + std::min<std::int64_t>(width.after, 0)});
    return concatenate({margin(width.before), middle, margin(width.after)}, axis);
  }
  const std::int64_t widest = std::max(width.before, width.after);
  require(size > 0 && (mode != PadMode::kReflect || widest < size), "pad", "axis ", axis, " of ",
          Described{x}, " is too short to pad by ", widest, " in that mode");
  const Tensor places = arange(-width.before, padded - width.before, 1, x.device());
  if (mode == PadMode::kCircular) return select(x, axis, places % size);
  if (mode == PadMode::kReplicate) return select(x, axis, clamp(places, 0, size - 1));
  return select(x, axis, (size - 1) - abs((size - 1) - abs(places)));
}

}  // namespace

Tensor concatenate(const std::vector<Tensor>& parts, std::int64_t axis) {
  require(!parts.empty(), "concatenate", "it needs at least one tensor");
  const DType dtype = common_dtype("concatenate", parts);
  Tensors alike;
  for (const Tensor& part : parts) alike.push_back(part.astype(dtype));
  return join(alike, axis_of("concatenate", parts.front(), axis));
}

Tensor stack(const std::vector<Tensor>& parts, std::int64_t axis) {
  require(!parts.empty(), "stack", "it needs at least one tensor");
  Tensors layers;
  for (const Tensor& part : parts) {
    require(part.shape() == parts.front().shape(), "stack", Described{parts.front()}, " and ",
            Described{part}, " differ in shape");
    layers.push_back(part.unsqueeze(axis_of("stack", part, axis, 1)));
  }
  return concatenate(layers, axis);
}

std::vector<Tensor> split(const Tensor& x, std::int64_t size, std::int64_t axis) {
  const std::int64_t length = x.size(axis_of("split", x, axis));
  require(size > 0, "split", "the size ", size, " is not positive");
  Tensors parts;
  for (std::int64_t start = 0; start < length || parts.empty(); start += parts.back().size(axis)) {
    parts.push_back(x.slice(axis, {start, start + std::min(size, length - start)}));
  }
  return parts;
}

Tensor flip(const Tensor& x, const Axes& axes) {
  const Shape reversed = axes_of("flip", x, axes);
  if (x.is_quantized()) {
    return record(
        "flip", Cost::kCostly, ops::kNothing, {x},
        [reversed](const Tensors& in) { return repacked(in[0], reversed); },
        [reversed](const Saved& s) { return Tensors{flip(s.grad, reversed)}; });
  }
  return record(
      "flip", Cost::kCheap, ops::kNothing, {x},
      [reversed](const Tensors& in) { return run("flip", {in[0], reversed}); },
      [reversed](const Saved& s) { return Tensors{flip(s.grad, reversed)}; });
}

Tensor repeat(const Tensor& x, const Shape& times) {
  require(std::ssize(times) >= x.rank() &&
              std::ranges::all_of(times, [](std::int64_t count) { return count >= 0; }),
          "repeat", Listed{times}, " is not a count for each axis of ", Described{x});
  Tensor tiled = x;
  while (tiled.rank() < std::ssize(times)) tiled = tiled.unsqueeze(0);
  for (std::int64_t axis = 0; axis < std::ssize(times); ++axis) {
    const Tensor one = tiled.unsqueeze(axis);
    tiled = one.expand(with_axis(one.shape(), axis, times[axis])).flatten(axis, axis + 1);
  }
  return state_of(tiled).storage == state_of(x).storage || !tiled.is_contiguous() ? tiled.clone()
                                                                                  : tiled;
}

Tensor pad(const Tensor& x, const std::vector<Padding>& widths, PadMode mode, Number value) {
  require(std::ssize(widths) <= x.rank(), "pad", Described{x}, " has fewer axes than the ",
          widths.size(), " widths");
  Tensor padded = widths.empty() ? x.clone() : x;
  std::int64_t axis = x.rank() - std::ssize(widths);
  for (const Padding& width : widths) padded = pad_axis(padded, axis++, width, mode, value);
  return padded;
}

Tensor gather(const Tensor& x, std::int64_t axis, const Tensor& indices) {
  const Tensor fibers = at_least_1d(x);
  axis = axis_of("gather", fibers, axis);
  return record(
             "gather", Cost::kCostly, ops::kSecond,
             {fibers, at_least_1d(as_indices("gather", indices))},
             [axis](const Tensors& in) { return run("gather", {in[0], axis, in[1]}); },
             [axis](const Saved& s) {
               // Repeated indices add up, which 16 bits would round at every step.
               const Tensor wide = widened(s.grad);
               const Tensor none = zeros({}, wide.device(), wide.dtype()).expand(s.shape());
               return Tensors{
                   scatter(none, axis, s.b(), wide, Combine::kAdd).astype(s.grad.dtype())};
             })
      .reshape(indices.shape());
}

Tensor scatter(const Tensor& x, std::int64_t axis, const Tensor& indices, const Tensor& values,
               Combine combine) {
  const Tensor fibers = at_least_1d(x);
  axis = axis_of("scatter", fibers, axis);
  const bool add = combine == Combine::kAdd;
  return record(
             "scatter", Cost::kCostly, ops::kSecond,
             {fibers, at_least_1d(as_indices("scatter", indices)), at_least_1d(values)},
             [axis, add](const Tensors& in) {
               return run("scatter", {in[0], axis, in[1], in[2], add});
             },
             [axis, add](const Saved& s) {
               const Tensor taken = gather(s.grad, axis, s.b());
               return Tensors{
                   add || !s.wants(0) ? s.grad : scatter(s.grad, axis, s.b(), zeros_like(taken)),
                   {},
                   taken};
             })
      .reshape(x.shape());
}

Tensor select(const Tensor& x, std::int64_t axis, const Tensor& indices) {
  const Slices slices("select", x, axis, indices);
  return gather(x, slices.axis, slices.indices).reshape(slices.shape);
}

Tensor select_assign(const Tensor& x, std::int64_t axis, const Tensor& indices,
                     const Tensor& values, Combine combine) {
  const Slices slices("select_assign", x, axis, indices);
  naming("select_assign",
         [&] { return broadcast_strides(values.shape(), values.strides(), slices.shape); });
  return scatter(x, slices.axis, slices.indices,
                 values.expand(slices.shape).reshape(slices.indices.shape()), combine);
}

Tensor embedding(const Tensor& table, const Tensor& indices) {
  require(table.rank() == 2, "embedding", "the table ", Described{table},
          " is not [entries, width]");
  return select(table, 0, as_indices("embedding", indices));
}

Tensor nonzero(const Tensor& x) {
  const Device device = x.device();
  const Tensor present = x.astype(DType::kBool).flatten();
  const Tensor counts = cumsum(present, 0);
  const std::int64_t count = x.numel() == 0 ? 0 : counts[-1].item<std::int64_t>();
  if (count == 0 || x.rank() == 0) return zeros({count, x.rank()}, device, DType::kI64);
  // Each element sends its position to its place in the list, and the zeros send theirs to a spare.
  const Tensor positions =
      scatter(zeros({count + 1}, device, DType::kI64), 0, where(present, counts - 1, count),
              arange(x.numel(), device))[{Slice(0, count), kNewAxis}];
  return floor_divide(positions, Tensor::from(contiguous_strides(x.shape()), device)) %
         Tensor::from(x.shape(), device);
}

}  // namespace teletensor
