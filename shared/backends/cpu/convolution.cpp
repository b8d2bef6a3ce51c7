// Convolution and its gradients, by oneDNN in float32. It picks the layouts that it computes in,
// and the tensors are reordered to and from those.

#include <algorithm>
#include <deque>

#include "shared/backends/cpu/onednn.h"
#include "shared/backends/cpu/routines.h"

namespace teletensor::cpu {
namespace {

using dnnl::memory;

memory::desc contiguous(const Shape& sizes) {
  return {sizes, memory::data_type::f32, contiguous_strides(sizes)};
}
memory::desc any_layout(const Shape& sizes) {
  return {sizes, memory::data_type::f32, memory::format_tag::any};
}

// One tensor of a primitive.
struct Port {
  Port(int name, std::optional<std::size_t> input, const Shape& sizes, const memory::desc& chosen)
      : role(name), argument(input), plain(contiguous(sizes)), inner(chosen) {
    if (plain == inner) return;
    reorder.emplace(dnnl::reorder::primitive_desc(engine(), input ? plain : inner, engine(),
                                                  input ? inner : plain, own_scratch()));
  }

  int role;
  std::optional<std::size_t> argument;  // None for the result.
  memory::desc plain;
  memory::desc inner;
  std::optional<Primitive> reorder;
};

// Runs the primitive on a few images at a time, so that they are still in the cache when they are
// reordered.
struct Convolver {
  void operator()(const Frame& frame) const {
    std::unordered_map<int, memory> arguments;
    std::deque<Staged> staged;
    std::vector<std::shared_ptr<void>> rooms;
    for (const Port& port : ports) {
      const Array& array = port.argument ? frame.array(*port.argument) : frame.outputs[0];
      staged.emplace_back(array, DType::kF32, is_contiguous(array.sizes, array.strides),
                          port.argument ? Staged::kInput : Staged::kResult);
      if (port.reorder)
        arguments[port.role] = {port.inner, engine(),
                                rooms.emplace_back(allocate(port.inner.get_size())).get()};
    }
    for (Index round = 0; round < rounds; ++round) {
      memory plain;
      for (std::size_t i = 0; i < ports.size(); ++i) {
        const Port& port = ports[i];
        if (round > 0 && (port.role == DNNL_ARG_WEIGHTS || port.role == DNNL_ARG_BIAS)) continue;
        plain = {port.plain, engine(), address(*staged[i], 0) + (round * port.plain.get_size())};
        if (!port.reorder) arguments[port.role] = plain;
        if (port.reorder && port.argument)
          port.reorder->run({{DNNL_ARG_FROM, plain}, {DNNL_ARG_TO, arguments[port.role]}});
      }
      primitive.run(arguments);
      if (const Port& result = ports.back(); result.reorder)
        result.reorder->run({{DNNL_ARG_FROM, arguments[result.role]}, {DNNL_ARG_TO, plain}});
    }
    staged.back().commit();
  }

  Primitive primitive;
  std::vector<Port> ports;  // The result comes last.
  Index rounds = 1;
};

// The most that divide the batch and fit the cache together, or else one.
Index images_per_round(const ops::Convolution& c) {
  constexpr Index kCachedElements = 1 << 19;
  Index images = std::clamp<Index>(
      kCachedElements / ((count_elements(c.x) + count_elements(c.y)) / c.batch), 1, c.batch);
  while (c.batch % images != 0) --images;
  return images;
}

Convolver plan(const ops::CheckedCall& call, const Frame& shapes, ops::Convolution c) {
  // The weights' gradient is a sum over the whole batch, and large weights should be read only
  // once.
  const bool in_rounds =
      !is<ops::ConvWeightGradient>(call) && count_elements(c.w) < count_elements(c.y) / c.batch;
  if (in_rounds) c.x[0] = c.y[0] = images_per_round(c);
  const Index rounds = c.batch / c.x[0];
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const Shape& stride = shapes.integers(3);
  const Shape& padding = shapes.integers(4);
  Shape gaps = shapes.integers(5);
  for (std::int64_t& gap : gaps) --gap;
  Shape w = c.w;
  if (c.groups > 1) {
    w[0] = c.outputs_per_group;
    w.insert(w.begin(), c.groups);
  }
  const bool biased = shapes.is_tensor(2);
  const dnnl::convolution_forward::primitive_desc forward(
      engine(),
      is<ops::Conv>(call) ? dnnl::prop_kind::forward_inference : dnnl::prop_kind::forward_training,
      kDirect, any_layout(c.x), any_layout(w), biased ? contiguous({c.w[0]}) : memory::desc(),
      any_layout(c.y), stride, gaps, padding, padding, own_scratch());
  if (is<ops::Conv>(call)) {
    std::vector<Port> ports = {{DNNL_ARG_SRC, 0, c.x, forward.src_desc()},
                               {DNNL_ARG_WEIGHTS, 1, w, forward.weights_desc()}};
    if (biased) ports.emplace_back(DNNL_ARG_BIAS, 2, Shape{c.w[0]}, forward.bias_desc());
    ports.emplace_back(DNNL_ARG_DST, std::nullopt, c.y, forward.dst_desc());
    return {Primitive(forward), std::move(ports), rounds};
  }
  if (is<ops::ConvTranspose>(call)) {
    const dnnl::convolution_backward_data::primitive_desc back(
        engine(), kDirect, any_layout(c.x), any_layout(w), any_layout(c.y), stride, gaps, padding,
        padding, forward, own_scratch());
    return {Primitive(back),
            {{DNNL_ARG_DIFF_DST, 0, c.y, back.diff_dst_desc()},
             {DNNL_ARG_WEIGHTS, 1, w, back.weights_desc()},
             {DNNL_ARG_DIFF_SRC, std::nullopt, c.x, back.diff_src_desc()}},
            rounds};
  }
  const dnnl::convolution_backward_weights::primitive_desc back(
      engine(), kDirect, any_layout(c.x), any_layout(w), any_layout(c.y), stride, gaps, padding,
      padding, forward, own_scratch());
  return {Primitive(back),
          {{DNNL_ARG_SRC, 0, c.x, back.src_desc()},
           {DNNL_ARG_DIFF_DST, 1, c.y, back.diff_dst_desc()},
           {DNNL_ARG_DIFF_WEIGHTS, std::nullopt, w, back.diff_weights_desc()}}};
}

// oneDNN works out its offsets in 32 bits, and isn't meant for windows that lie wholly in the
// padding.
bool is_usual(const ops::Convolution& c) {
  const auto modest = [](const ops::Window& w) {
    return std::max({w.kernel, w.stride, w.dilation}) < 4096 &&
           w.padding <= w.dilation * (w.kernel - 1);
  };
  return c.batch > 0 && std::ranges::all_of(c.windows.axes, modest) &&
         std::max({count_elements(c.x) / c.batch, count_elements(c.y) / c.batch,
                   count_elements(c.w)}) < (1 << 28);
}

}  // namespace

Routine convolution_routine(const ops::CheckedCall& call, const Frame& shapes) {
  const auto geometry = is<ops::Conv>(call)                 ? ops::Conv::geometry
                        : is<ops::ConvTranspose>(call)      ? ops::ConvTranspose::geometry
                        : is<ops::ConvWeightGradient>(call) ? ops::ConvWeightGradient::geometry
                                                            : nullptr;
  if (geometry == nullptr || !kSimdFloats.contains(call.dtype)) return {};
  const auto windows = geometry(shapes);
  if (!is_usual(windows)) return {};
  try {
    return plan(call, shapes, windows);
  } catch (const dnnl::error&) {
    return {};  // It has no kernel for this case.
  }
}

}  // namespace teletensor::cpu
