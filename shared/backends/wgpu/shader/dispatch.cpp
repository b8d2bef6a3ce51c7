#include "shared/backends/wgpu/shader/dispatch.h"

#include <algorithm>
#include <utility>

namespace teletensor::wgpu {
namespace {

constexpr int kThreads = 256;
// A driver resets a GPU that one batch keeps busy for seconds, so long work goes in slices of this
// many steps. A slice still fills a large GPU, and stays within WebGPU's limit for an axis.
constexpr Index kSliceSteps = Index{1} << 35;
constexpr Index kLeastSliceWorkgroups = 256;
constexpr Index kMostSliceWorkgroups = 65535;
// From this many points on, a shader that is made for the case is worth compiling.
constexpr Index kManyPoints = 4096;

std::uint32_t word_of(Index value) {
  if (value > kMostElements || value < -kMostElements) {
    throw Error(ErrorKind::kUnsupported, "a wgpu device counts up to ", kMostElements,
                ", and this needs ", value, "; work on smaller parts");
  }
  return std::uint32_t(value);
}

template <class W>
std::uint64_t element_bits(DType dtype, W value) {
  alignas(8) std::array<std::byte, 8> bytes{};
  kernels::Elements<W>({bytes.data(), dtype}).set(0, value);
  return same_bits<std::uint64_t>(bytes);
}

}  // namespace

Walk walk_of(Sizes sizes, const std::vector<Shape>& strides) {
  const Shape zeros(sizes.size());
  std::array<Sizes, 4> all = {zeros, zeros, zeros, zeros};
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (!strides[i].empty()) all.at(i) = strides[i];
  }
  return {sizes, all};
}

Packing packing_in(const Walk& walk, int tensor) {
  const auto keeps_alignment = [&](const auto& steps) { return steps[tensor] % 4 == 0; };
  return {walk.step()[tensor],
          std::all_of(walk.steps, walk.steps + walk.rank - 1, keeps_alignment)};
}

bool suits_packs(const Walk& walk) {
  return walk.count >= kManyPoints && walk.sizes[walk.rank - 1] % 4 == 0;
}

DType widened(DType dtype) {
  if (dtype == DType::kF64 || dtype == DType::kU64) return dtype;
  return kFloats.contains(dtype) ? DType::kF32 : DType::kI64;
}

Dispatch::Bits bits_of_number(std::size_t slot, DType dtype) {
  return [=](const kernels::Frame& frame) {
    std::uint64_t bits = 0;
    kernels::with_compute_type(
        dtype, [&]<class W>() { bits = element_bits(dtype, frame.number<W>(slot)); });
    return bits;
  };
}

Dispatch::Dispatch(std::string_view kernel, DType dtype, int width)
    : dtype_(dtype), width_(width), shader_{type_for(dtype)} {
  choose("KERNEL", std::string(kernel)).choose("WIDTH", width).integer("zero", 0);
  declare(
      "@group(0) @binding(0) var<uniform> p: Parameters;\n"
      "@compute @workgroup_size(THREADS) fn main(@builtin(workgroup_id) id: vec3u,\n"
      "    @builtin(local_invocation_index) lane: u32) {\n"
      "  KERNEL(p.first_group + i32(id.x), i32(lane));\n"
      "}");
}

// A field is aligned to its own size, up to four words.
std::size_t Dispatch::add_field(std::string_view name, std::string_view type, std::size_t words) {
  const std::size_t alignment = std::min<std::size_t>(words, 4);
  const std::size_t first = (words_.size() + alignment - 1) / alignment * alignment;
  words_.resize(first + words);
  fields_.append(name).append(": ").append(type).append(", ");
  return first;
}

Dispatch& Dispatch::bind(Binding binding) {
  const std::size_t start_word = add_field(binding.name + "_start", "i32", 1);
  if (width_ > 1) integer(binding.name + "_pack_step", binding.packing.step);
  bindings_.push_back({std::move(binding), start_word});
  return *this;
}

Dispatch& Dispatch::read(std::string name, const Array& array, Packing packing) {
  return bind({std::move(name), array, false, packing});
}

Dispatch& Dispatch::write(std::string name, const Array& array, Packing packing) {
  return bind({std::move(name), array, true, packing});
}

Dispatch& Dispatch::repeat(const std::string& name, DType dtype, Bits bits) {
  value(name + "_value", dtype, std::move(bits));
  return declare(uniform_accessors(name, type_for(dtype), name + "_value()", width_));
}

Dispatch& Dispatch::integer(std::string_view name, Index value) {
  const std::size_t first = add_field(name, "i32", 1);
  words_[first] = word_of(value);
  return *this;
}

Dispatch& Dispatch::integers(std::string_view name, std::array<Index, 3> values) {
  const std::size_t first = add_field(name, "vec4i", 4);
  std::ranges::transform(values, &words_[first], word_of);
  return *this;
}

Dispatch& Dispatch::value(const std::string& name, DType dtype, Bits bits) {
  given_.emplace_back(add_field(name + "_bits", "vec2u", 2), std::move(bits));
  return declare(concat("fn ", name, "() -> ", type_for(dtype), " { return decode_", dtype, "(p.",
                        name, "_bits); }"));
}

Dispatch& Dispatch::real(const std::string& name, double value) {
  const DType dtype = widened(dtype_);
  const std::uint64_t bits =
      dtype == DType::kF64 ? element_bits(dtype, value) : element_bits(dtype, float(value));
  return this->value(name, dtype, [bits](const kernels::Frame&) { return bits; });
}

Dispatch& Dispatch::number(const std::string& name, std::size_t slot) {
  return value(name, widened(dtype_), bits_of_number(slot, widened(dtype_)));
}

Dispatch& Dispatch::walk(std::string_view name, const Walk& points) {
  return walk(name, points, points.count >= kManyPoints);
}

// Each axis has two vectors: its steps, and then its size.
Dispatch& Dispatch::walk(std::string_view name, const Walk& points, bool is_unrolled) {
  const std::size_t room = is_unrolled ? points.rank : ops::kMaxCoreRank;
  const std::size_t first = add_field(name, concat("array<vec4i, ", 2 * room, ">"), 8 * room);
  for (int axis = 0; axis < points.rank; ++axis) {
    std::uint32_t* const words = &words_[first + (8 * std::size_t(axis))];
    std::ranges::transform(points.steps[axis].values, words, word_of);
    words[4] = word_of(std::max<Index>(points.sizes[axis], 1));
  }
  const std::string step =
      "{ let size = u32(p.NAME[(2 * AXIS) + 1].x); let outer = rest / size; "
      "at += i32(rest - (outer * size)) * p.NAME[2 * AXIS]; rest = outer; } ";
  std::string steps;
  if (is_unrolled) {
    for (int axis = points.rank - 1; axis > 0; --axis)
      steps += replaced(step, "AXIS", concat(axis));
  } else {
    integer(concat(name, "_rank"), points.rank);
    steps = "for (var axis = p.NAME_rank - 1; axis > 0; axis--) " + replaced(step, "AXIS", "axis");
  }
  return declare(
      replaced("fn NAME(point: i32) -> vec4i { var rest = u32(point); var at = vec4i(); " + steps +
                   "return at + (i32(rest) * p.NAME[0]); }",
               "NAME", name));
}

Dispatch& Dispatch::choose(std::string name, std::string text) {
  shader_.names[std::move(name)] = std::move(text);
  return *this;
}

Dispatch& Dispatch::declare(std::string_view text) {
  shader_.declarations.append(text).append("\n");
  return *this;
}

void Dispatch::for_each(Index count, Index steps) {
  integer("count", count)
      .in_workgroups(divide_up(count, Index{kThreads} * width_), kThreads, steps);
}

void Dispatch::in_workgroups(Index count, int threads, Index steps) {
  workgroups_ = word_of(count);
  steps_per_workgroup_ = threads * std::clamp<Index>(steps, 1, kSliceSteps);
  first_group_word_ = add_field("first_group", "i32", 1);
  choose("THREADS", threads);
  declare("struct Parameters { " + fields_ + "}");
  if (words_.size() * sizeof(std::uint32_t) > kMostParameterBytes)
    throw Error(ErrorKind::kRuntime, "a shader has too many parameters");
}

bool Dispatch::needs_f64() const {
  return dtype_ == DType::kF64 || std::ranges::any_of(bindings_, [](const Binding& binding) {
           return binding.array.dtype == DType::kF64;
         });
}

std::shared_ptr<const Pipeline> Dispatch::pipeline_for(const Traits& traits,
                                                       Pipelines& pipelines) const {
  Shader shader = shader_;
  std::string accesses;
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    shader.declarations +=
        accessors_for(bindings_[i], placements_[i],
                      {width_, traits.page_bytes, word_of(std::ssize(accesses) + 1)});
    accesses.append(placements_[i].pages, bindings_[i].writes ? 'w' : 'r');
  }
  if (accesses.size() > traits.most_bindings) {
    throw Error(ErrorKind::kUnsupported, "its tensors span ", accesses.size(), " pages of ",
                format_bytes(traits.page_bytes), ", and ", traits.name, " can bind ",
                traits.most_bindings, " at once; work on smaller parts");
  }
  return pipelines.find(shader.key(), accesses, [&] { return link(shader); });
}

void Dispatch::run(const kernels::Frame& frame, std::span<const Location> locations,
                   const Traits& traits, Pipelines& pipelines, Queue& queue) {
  if (workgroups_ == 0) return;
  blocks_.clear();
  placements_.resize(bindings_.size());
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    const Bound& bound = bindings_[i];
    const Array& array = bound.array;
    if (!array.place) continue;
    const Location& location = locations[*array.place];
    const std::uint64_t start = (location.offset_bytes / array.size_bytes()) + array.offset;
    const Placement placement{std::uint32_t(location.pages.size()),
                              width_ == 4 && bound.packing.step == 1 && bound.packing.is_aligned &&
                                  start % 4 == 0 && array.size_bytes() <= 4};
    if (std::exchange(placements_[i], placement) != placement) pipeline_ = nullptr;
    words_[bound.start_word] = std::uint32_t(start);
    for (const Pool::Lease& page : location.pages) blocks_.push_back(page.get());
  }
  for (const auto& [word, bits_in] : given_) {
    const std::uint64_t bits = bits_in(frame);
    words_[word] = std::uint32_t(bits);
    words_[word + 1] = std::uint32_t(bits >> 32);
  }
  if (!pipeline_) pipeline_ = pipeline_for(traits, pipelines);
  const Index slice =
      std::clamp(kSliceSteps / steps_per_workgroup_, kLeastSliceWorkgroups, kMostSliceWorkgroups);
  for (Index first = 0; first < workgroups_; first += slice) {
    const Index count = std::min(slice, workgroups_ - first);
    words_[first_group_word_] = std::uint32_t(first);
    queue.dispatch(*pipeline_, blocks_, words_,
                   {std::uint32_t(count), std::uint64_t(count * steps_per_workgroup_)});
  }
}

}  // namespace teletensor::wgpu
