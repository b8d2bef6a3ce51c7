#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

// A random subscript, and the positions that it takes along each axis by Python's rules.
struct Subscripts {
  Subscripts(Draw& draw, const Shape& shape) {
    for (const std::int64_t size : shape) {
      if (size > 0 && draw.between(0, 3) == 0) {
        const std::int64_t position = draw.between(-size, size - 1);
        items.emplace_back(position);
        positions.push_back(at::scalar_tensor((position + size) % size, at::kLong));
        continue;
      }
      const auto end = [&] {
        return draw.flag() ? std::optional(draw.between(-size - 1, size + 1)) : std::nullopt;
      };
      const Slice slice{end(), end(), draw.between(1, 3) * (draw.between(0, 3) == 0 ? -1 : 1)};
      items.emplace_back(slice);
      // A backward slice is a forward one on the mirror image, where position i is -1 - i.
      const auto mirrored = [&](std::optional<std::int64_t> i) {
        return i && slice.step < 0 ? -1 - *i : i;
      };
      const at::Tensor all = slice.step < 0 ? at::arange(size).flip(0) : at::arange(size);
      positions.push_back(
          all.slice(0, mirrored(slice.start), mirrored(slice.stop), std::abs(slice.step)));
    }
  }

  at::Tensor take(at::Tensor x) const {
    for (auto axis = std::ssize(positions) - 1; axis >= 0; --axis) {
      x = positions[axis].dim() == 0 ? x.select(axis, positions[axis].item<std::int64_t>())
                                     : x.index_select(axis, positions[axis]);
    }
    return x;
  }

  std::vector<Subscript> items;
  std::vector<at::Tensor> positions;
};

at::Tensor numbered(const Shape& shape) {
  return at::arange(c10::multiply_integers(shape)).view(shape);
}

Sample draw_slice_assign(Draw& draw) {
  const Shape shape = draw.shape();
  const Subscripts where(draw, shape);
  const at::Tensor places = where.take(numbered(shape));
  return {{draw.values(shape), draw.values(draw.narrower(places.sizes().vec()))},
          [=](Ours in) { return slice_assign(in[0], where.items, in[1]); },
          [=](Theirs in) {
            return in[0]
                .flatten()
                .index_copy(0, places.flatten(), in[1].expand_as(places).flatten())
                .view(shape);
          }};
}

Sample draw_reshape(Draw& draw) {
  const Shape shape = draw.shape();
  // Joins some neighbours, splits some even sizes, and adds some ones.
  Shape target;
  for (const std::int64_t size : shape) {
    if (!target.empty() && draw.flag()) {
      target.back() *= size;
    } else if (size % 2 == 0 && draw.flag()) {
      target.insert(target.end(), {2, size / 2});
    } else {
      target.push_back(size);
    }
    if (draw.between(0, 4) == 0) target.push_back(1);
  }
  if (draw.flag()) std::ranges::reverse(target);
  if (!target.empty() && draw.flag()) target[draw.between(0, std::ssize(target) - 1)] = -1;
  return {{draw.values(shape)},
          [=](Ours in) { return in[0].reshape(target); },
          [=](Theirs in) { return in[0].reshape(target); }};
}

Sample draw_pad(Draw& draw, PadMode mode, const char* name) {
  Shape shape = {draw.batch(), draw.between(1, 3)};
  std::vector<Padding> widths(draw.between(1, 3));
  Shape flat;
  for (Padding& width : widths) {
    const std::int64_t size = shape.emplace_back(draw.between(3, 6));
    width = {draw.between(mode == PadMode::kCircular ? 0 : -1, size - 1),
             draw.between(mode == PadMode::kCircular ? 0 : -1, size - 1)};
    if (mode == PadMode::kReflect) width = {std::abs(width.before), std::abs(width.after)};
    flat.insert(flat.begin(), {width.before, width.after});
  }
  return {{draw.values(shape)},
          [=](Ours in) { return pad(in[0], widths, mode, 3); },
          [=](Theirs in) {
            return mode == PadMode::kConstant ? at::constant_pad_nd(in[0], flat, 3)
                                              : at::pad(in[0], flat, name);
          }};
}

// Indices that don't repeat along the axis, since the order of replacement is not specified.
Drawn distinct_indices(Draw& draw, const Shape& shape, std::int64_t axis, std::int64_t limit) {
  Shape entire = shape;
  entire[axis] = limit;
  const Drawn keys = draw.indices(entire, 1000);
  return Draw::given(at::argsort(keys.view(keys.base).contiguous(), true, axis, false)
                         .narrow(axis, 0, shape[axis]));
}

Sample draw_scatter(Draw& draw, Combine combine) {
  const Shape shape = draw.shape(1);
  const std::int64_t axis = draw.between(0, std::ssize(shape) - 1);
  Shape fewer = shape;
  for (std::int64_t& size : fewer) size = draw.between(std::min<std::int64_t>(size, 1), size);
  const bool add = combine == Combine::kAdd;
  return {
      {draw.values(shape),
       add ? draw.indices(fewer, shape[axis]) : distinct_indices(draw, fewer, axis, shape[axis]),
       draw.values(fewer)},
      [=](Ours in) { return scatter(in[0], axis, in[1], in[2], combine); },
      [=](Theirs in) {
        return add ? in[0].scatter_add(axis, in[1], in[2]) : in[0].scatter(axis, in[1], in[2]);
      }};
}

Sample draw_select_assign(Draw& draw, Combine combine) {
  const Shape shape = draw.shape(1);
  const std::int64_t axis = draw.between(0, std::ssize(shape) - 1);
  Shape selected = shape;
  selected[axis] = draw.between(0, shape[axis]);
  const bool add = combine == Combine::kAdd;
  return {{draw.values(shape),
           add ? draw.indices({selected[axis]}, shape[axis])
               : distinct_indices(draw, {selected[axis]}, 0, shape[axis]),
           draw.values(selected)},
          [=](Ours in) { return select_assign(in[0], axis, in[1], in[2], combine); },
          [=](Theirs in) {
            return add ? in[0].index_add(axis, in[1], in[2]) : in[0].index_copy(axis, in[1], in[2]);
          }};
}

void add_view_cases(std::vector<Case>& cases) {
  cases.push_back({"index", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     const Subscripts where(draw, shape);
                     return Sample{{draw.values(shape)},
                                   [=](Ours in) { return in[0].at(where.items); },
                                   [=](Theirs in) { return where.take(in[0]); }};
                   }});
  cases.push_back(
      {"index_with_ellipsis", kCoreDTypes, 0, [](Draw& draw) {
         return Sample{
             {draw.values(draw.shape(2))},
             [](Ours in) {
               return in[0][{Slice(1, {}), kNewAxis, kEllipsis, Slice({}, -1, 2), kNewAxis}];
             },
             [](Theirs in) {
               return in[0].slice(0, 1).slice(-1, {}, -1, 2).unsqueeze(1).unsqueeze(-1);
             }};
       }});
  cases.push_back({"slice_assign", kCoreDTypes, 0, draw_slice_assign});
  cases.push_back({"reshape", kCoreDTypes, 0, draw_reshape});
  cases.push_back({"permute", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     const Shape order = draw.order(shape.size());
                     return Sample{{draw.values(shape)},
                                   [=](Ours in) { return in[0].permute(order).contiguous(); },
                                   [=](Theirs in) { return in[0].permute(order); }};
                   }});
  cases.push_back(
      {"transpose_and_flatten", kCoreDTypes, 0, [](Draw& draw) {
         const Shape shape = draw.shape(2);
         const std::int64_t axis = draw.axis(shape);
         return Sample{
             {draw.values(shape)},
             [=](Ours in) { return in[0].transpose(axis, 1).unsqueeze(axis).flatten(1).clone(); },
             [=](Theirs in) { return in[0].transpose(axis, 1).unsqueeze(axis).flatten(1); }};
       }});
  cases.push_back({"expand", kCoreDTypes, kSums, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     return Sample{{draw.values(draw.narrower(shape))},
                                   [=](Ours in) { return in[0].expand(shape); },
                                   [=](Theirs in) { return in[0].expand(shape); }};
                   }});
  cases.push_back({"unfold", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape(1);
                     const std::int64_t axis = draw.between(0, std::ssize(shape) - 1);
                     const std::int64_t size = std::min(shape[axis], draw.between(1, 3));
                     const std::int64_t step = draw.between(1, 3);
                     return Sample{{draw.values(shape)},
                                   [=](Ours in) { return in[0].unfold(axis, size, step); },
                                   [=](Theirs in) { return in[0].unfold(axis, size, step); }};
                   }});
  cases.push_back({"split", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape(1);
                     const std::int64_t size = (shape.back() / 3) + draw.between(1, 2);
                     return Sample{{draw.values(shape)},
                                   [=](Ours in) { return split(in[0], size, -1); },
                                   [=](Theirs in) { return in[0].split(size, -1); }};
                   }});
}

}  // namespace

void add_indexing_cases(std::vector<Case>& cases) {
  add_view_cases(cases);
  cases.push_back({"flip", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     const Shape axes = draw.axes(shape);
                     const Shape listed = axes.empty() ? draw.order(shape.size()) : axes;
                     return Sample{{draw.values(shape)},
                                   [=](Ours in) { return flip(in[0], axes); },
                                   [=](Theirs in) { return in[0].flip(listed); }};
                   }});
  cases.push_back({"concatenate", kCoreDTypes, 0, [](Draw& draw) {
                     Shape shape = draw.shape(1);
                     const std::int64_t axis = draw.between(0, std::ssize(shape) - 1);
                     Sample sample{{},
                                   [=](Ours in) { return concatenate(in, axis); },
                                   [=](Theirs in) { return at::cat(in, axis); }};
                     for (auto count = draw.between(1, 4); count > 0;
                          --count, shape[axis] = draw.between(0, 3))
                       sample.inputs.push_back(draw.values(shape));
                     return sample;
                   }});
  cases.push_back({"stack", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     const std::int64_t axis =
                         draw.between(-std::ssize(shape) - 1, std::ssize(shape));
                     return Sample{{draw.values(shape), draw.values(shape)},
                                   [=](Ours in) { return stack(in, axis); },
                                   [=](Theirs in) { return at::stack(in, axis); }};
                   }});
  cases.push_back({"repeat", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     Shape times(shape.size() + draw.between(0, 1));
                     for (std::int64_t& count : times) count = draw.between(1, 2);
                     return Sample{{draw.values(shape)},
                                   [=](Ours in) { return repeat(in[0], times); },
                                   [=](Theirs in) { return in[0].repeat(times); }};
                   }});
  cases.push_back({"pad_constant", kCoreDTypes, 0,
                   [](Draw& draw) { return draw_pad(draw, PadMode::kConstant, ""); }});
  cases.push_back({"pad_reflect", kNumbers, 0,
                   [](Draw& draw) { return draw_pad(draw, PadMode::kReflect, "reflect"); }});
  cases.push_back({"pad_replicate", kNumbers, 0,
                   [](Draw& draw) { return draw_pad(draw, PadMode::kReplicate, "replicate"); }});
  cases.push_back({"pad_circular", kNumbers, 0,
                   [](Draw& draw) { return draw_pad(draw, PadMode::kCircular, "circular"); }});
  cases.push_back({"gather", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape(1);
                     const std::int64_t axis = draw.between(0, std::ssize(shape) - 1);
                     Shape listed = shape;
                     for (std::int64_t& size : listed)
                       size = draw.between(std::min<std::int64_t>(size, 1), size);
                     listed[axis] *= 2;
                     return Sample{{draw.values(shape), draw.indices(listed, shape[axis])},
                                   [=](Ours in) { return gather(in[0], axis, in[1]); },
                                   [=](Theirs in) { return in[0].gather(axis, in[1]); }};
                   }});
  cases.push_back({"scatter", kCoreDTypes, 0,
                   [](Draw& draw) { return draw_scatter(draw, Combine::kReplace); }});
  cases.push_back({"scatter_add", kCoreDTypes, kSums,
                   [](Draw& draw) { return draw_scatter(draw, Combine::kAdd); }});
  cases.push_back({"select", kCoreDTypes, 0, [](Draw& draw) {
                     const Shape shape = draw.shape(1);
                     const std::int64_t axis = draw.between(0, std::ssize(shape) - 1);
                     return Sample{
                         {draw.values(shape),
                          draw.indices({shape[axis] == 0 ? 0 : draw.between(0, 6)}, shape[axis])},
                         [=](Ours in) { return select(in[0], axis, in[1]); },
                         [=](Theirs in) { return in[0].index_select(axis, in[1]); }};
                   }});
  cases.push_back({"select_assign", kCoreDTypes, 0,
                   [](Draw& draw) { return draw_select_assign(draw, Combine::kReplace); }});
  cases.push_back({"select_add", kCoreDTypes, kSums,
                   [](Draw& draw) { return draw_select_assign(draw, Combine::kAdd); }});
  cases.push_back({"embedding", kCoreDTypes, 0, [](Draw& draw) {
                     const std::int64_t entries = draw.size();
                     return Sample{
                         {draw.values({entries, 9 * draw.size()}),
                          draw.indices({draw.batch(), draw.size()}, entries)},
                         [](Ours in) { return embedding(in[0], in[1].astype(DType::kI32)); },
                         [](Theirs in) { return at::embedding(in[0], in[1]); }};
                   }});
  cases.push_back({"nonzero", kCoreDTypes, kReadsBack | kSpecialValues, [](Draw& draw) {
                     return Sample{{draw.values(draw.shape(), -0.2, 0.2)},
                                   [](Ours in) { return nonzero(in[0]); },
                                   [](Theirs in) { return in[0].nonzero(); }};
                   }});
}

}  // namespace teletensor::testing
