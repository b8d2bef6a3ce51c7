// A Dispatch describes one launch of a kernel of wgsl/: its tensors, its parameters and its grid.
//
// Sizes and strides are parameters, so that one shader serves every shape. No text of a client's
// ever reaches a shader's source.
#pragma once

#include <array>
#include <functional>

#include "shared/backends/wgpu/runtime/queue.h"
#include "shared/backends/wgpu/shader/accessors.h"
#include "shared/backends/wgpu/shader/linker.h"

namespace teletensor::wgpu {

// Shaders count in 32 bits, with room to round up to whole workgroups.
inline constexpr Index kMostElements = 2'000'000'000;

// The points of a shape, as up to four tensors see them.
using Walk = kernels::Walk<4>;
Walk walk_of(Sizes sizes, const std::vector<Shape>& strides);

// How that tensor of the walk lies in packs of four along its rows.
Packing packing_in(const Walk& walk, int tensor);
// Whether its rows are whole packs, and there are enough to be worth another shader.
bool suits_packs(const Walk& walk);

class Dispatch {
 public:
  // A parameter that each call of the op gives anew.
  using Bits = std::function<std::uint64_t(const kernels::Frame&)>;

  // The memory of one of the plan's places in one call.
  struct Location {
    std::span<const Pool::Lease> pages;  // Those that have any of its bytes.
    std::uint64_t offset_bytes = 0;
  };

  // A pack has `width` elements, which is 1 or 4.
  Dispatch(std::string_view kernel, DType dtype, int width);

  Dispatch& read(std::string name, const Array& array, Packing packing = {});
  Dispatch& write(std::string name, const Array& array, Packing packing = {});
  // In place of a tensor, one value of that dtype.
  Dispatch& repeat(const std::string& name, DType dtype, Bits bits);

  // The kernel reads these two as `p.name`.
  Dispatch& integer(std::string_view name, Index value);
  Dispatch& integers(std::string_view name, std::array<Index, 3> values);
  // It reads these three as `name()`. The last is an argument of the op.
  Dispatch& value(const std::string& name, DType dtype, Bits bits);
  Dispatch& real(const std::string& name, double value);
  Dispatch& number(const std::string& name, std::size_t slot);
  // `name(point)` gives the four offsets. A walk that is unrolled needs a shader for its rank.
  Dispatch& walk(std::string_view name, const Walk& points, bool is_unrolled);
  Dispatch& walk(std::string_view name, const Walk& points);

  // These change the shader.
  Dispatch& choose(std::string name, std::string text);
  Dispatch& choose(std::string name, const char* text) {
    return choose(std::move(name), std::string(text));
  }
  Dispatch& choose(std::string name, bool flag) {
    return choose(std::move(name), flag ? "true" : "false");
  }
  Dispatch& choose(std::string name, int count) { return choose(std::move(name), concat(count)); }
  Dispatch& declare(std::string_view text);

  // One of these ends the description. The first gives the kernel `p.count`. Each thread takes
  // about `steps` multiply-adds.
  void for_each(Index count, Index steps = 1);
  void in_workgroups(Index count, int threads, Index steps = 1);

  bool needs_f64() const;

  // It needs the context's lock.
  void run(const kernels::Frame& frame, std::span<const Location> locations, const Traits& traits,
           Pipelines& pipelines, Queue& queue);

 private:
  struct Bound : Binding {
    std::size_t start_word = 0;
  };

  Dispatch& bind(Binding binding);
  std::size_t add_field(std::string_view name, std::string_view type, std::size_t words);
  std::shared_ptr<const Pipeline> pipeline_for(const Traits& traits, Pipelines& pipelines) const;

  DType dtype_;
  int width_;
  Shader shader_;
  std::vector<Bound> bindings_;
  std::string fields_;
  std::vector<std::uint32_t> words_;
  std::vector<std::pair<std::size_t, Bits>> given_;  // With the first word of each.
  Index workgroups_ = 0;
  Index steps_per_workgroup_ = 1;
  std::size_t first_group_word_ = 0;

  // Of the last call, since the next will most likely have the same.
  std::vector<Placement> placements_;
  std::shared_ptr<const Pipeline> pipeline_;
  std::vector<Block*> blocks_;
};

// The dtype whose elements hold all that the type for that one does.
DType widened(DType dtype);

// The bits of an op's number as an element of that dtype.
Dispatch::Bits bits_of_number(std::size_t slot, DType dtype);

}  // namespace teletensor::wgpu
