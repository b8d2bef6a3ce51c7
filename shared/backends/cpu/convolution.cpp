// Convolution and its gradients, by oneDNN in float32. It picks the layouts that it computes in,
// and the tensors are reordered to and from those.

#include <algorithm>
#include <deque>
#include <dnnl.hpp>

#include "shared/backends/cpu/routines.h"

namespace teletensor::cpu {
namespace {

using dnnl::memory;

const dnnl::engine& engine() {
  static const dnnl::engine& cpu = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return cpu;
}

memory::desc contiguous(const Shape& sizes) {
  return {sizes, memory::data_type::f32, contiguous_strides(sizes)};
}
memory::desc any_layout(const Shape& sizes) {
  return {sizes, memory::data_type::f32, memory::format_tag::any};
}

// With scratch memory from the caller, one primitive can run on several threads at once.
dnnl::primitive_attr own_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

// A primitive that is ready to run.
struct Stage {
  explicit Stage(const dnnl::primitive_desc_base& description)
      : primitive(description.get()), scratch(description.scratchpad_desc()) {}

  void run(dnnl::stream& stream, std::unordered_map<int, memory> arguments) const {
    const std::shared_ptr<void> room = allocate(scratch.get_size());
    arguments.try_emplace(DNNL_ARG_SCRATCHPAD, scratch, engine(), room.get());
    primitive.execute(stream, arguments);
    stream.wait();
  }

  dnnl::primitive primitive;
  memory::desc scratch;
};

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
  std::optional<Stage> reorder;
};

struct Convolver {
  void operator()(const Frame& frame) const {
    dnnl::stream stream(engine());
    std::unordered_map<int, memory> arguments;
    std::deque<Staged> staged;
    std::vector<std::shared_ptr<void>> rooms;
    for (const Port& port : ports) {
      const Array& array = port.argument ? frame.array(*port.argument) : frame.outputs[0];
      staged.emplace_back(array, DType::kF32, is_contiguous(array.sizes, array.strides),
                          port.argument ? Staged::kInput : Staged::kResult);
      void* const data = staged.back()->data;
      const memory inner(
          port.inner, engine(),
          port.reorder ? rooms.emplace_back(allocate(port.inner.get_size())).get() : data);
      arguments[port.role] = inner;
      if (port.argument && port.reorder)
        port.reorder->run(stream,
                          {{DNNL_ARG_FROM, {port.plain, engine(), data}}, {DNNL_ARG_TO, inner}});
    }
    stage.run(stream, arguments);
    if (const Port& result = ports.back(); result.reorder) {
      result.reorder->run(stream, {{DNNL_ARG_FROM, arguments[result.role]},
                                   {DNNL_ARG_TO, {result.plain, engine(), staged.back()->data}}});
    }
    staged.back().commit();
  }

  Stage stage;
  std::vector<Port> ports;  // The result comes last.
};

Convolver plan(const ops::CheckedCall& call, const Frame& shapes, const ops::Convolution& c) {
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
    return {Stage(forward), std::move(ports)};
  }
  if (is<ops::ConvTranspose>(call)) {
    const dnnl::convolution_backward_data::primitive_desc back(
        engine(), kDirect, any_layout(c.x), any_layout(w), any_layout(c.y), stride, gaps, padding,
        padding, forward, own_scratch());
    return {Stage(back),
            {{DNNL_ARG_DIFF_DST, 0, c.y, back.diff_dst_desc()},
             {DNNL_ARG_WEIGHTS, 1, w, back.weights_desc()},
             {DNNL_ARG_DIFF_SRC, std::nullopt, c.x, back.diff_src_desc()}}};
  }
  const dnnl::convolution_backward_weights::primitive_desc back(
      engine(), kDirect, any_layout(c.x), any_layout(w), any_layout(c.y), stride, gaps, padding,
      padding, forward, own_scratch());
  return {Stage(back),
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
  if (geometry == nullptr || !kSimdFloats.contains(call.dtype) || !is_usual(geometry(shapes)))
    return {};
  try {
    return plan(call, shapes, geometry(shapes));
  } catch (const dnnl::error&) {
    return {};  // It has no kernel for this case.
  }
}

}  // namespace teletensor::cpu
