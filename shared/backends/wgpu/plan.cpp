#include "shared/backends/wgpu/plan.h"

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

template <class... Ops>
void add_routine(Plan& plan, std::size_t op, ops::OpList<Ops...> /*ops*/) {
  using Routine = void (*)(Plan&);
  static constexpr std::array<Routine, sizeof...(Ops)> kRoutines = {
      [](Plan& own) { plan_op(Ops(), own); }...};
  kRoutines.at(op)(plan);
}

void require_countable(Index count) {
  if (count <= kMostElements) return;
  throw Error(ErrorKind::kUnsupported, "on a wgpu device an op's tensor may span ", kMostElements,
              " elements, and one here spans ", count, "; work on smaller parts");
}

// Gives the operands of one call their places, and keeps any copies of them alive.
class Locator {
 public:
  Locator(Context& context, std::size_t count) : context_(context) { found_.reserve(count); }

  // WebGPU can't bind one buffer for both reading and writing, so the source of an assignment
  // within a storage is copied first. That also makes overlapping views safe.
  void protect(Buffer* target) { target_ = target; }

  Dispatch::Location* locate(Buffer& buffer, std::uint64_t offset_bytes, std::uint64_t size_bytes) {
    auto* memory = static_cast<Memory*>(&buffer);
    const bool is_target = memory == target_ && found_.empty();
    if (is_target && &memory->context != &context_)
      throw Error(ErrorKind::kValue, "its target is on another GPU; run it on that one");
    if (!is_target && (memory == target_ || &memory->context != &context_)) {
      const std::uint64_t before = offset_bytes % 4;
      memory = keep(context_.copy_of(*memory, offset_bytes - before, before + size_bytes));
      offset_bytes = before;
    }
    const std::uint64_t page_bytes = context_.traits().page_bytes;
    const std::uint64_t first = offset_bytes / page_bytes;
    const std::uint64_t last = (offset_bytes + size_bytes - 1) / page_bytes;
    return &found_.emplace_back(Dispatch::Location{
        std::span(memory->pages).subspan(first, last - first + 1), offset_bytes % page_bytes});
  }

  Memory* keep(std::unique_ptr<Memory> memory) {
    return kept_.emplace_back(std::move(memory)).get();
  }

 private:
  Context& context_;
  Buffer* target_ = nullptr;
  std::vector<Dispatch::Location> found_;
  std::vector<std::unique_ptr<Memory>> kept_;
};

Dispatch::Location location_of(const kernels::Array& array) {
  return array.data != nullptr ? *static_cast<Dispatch::Location*>(array.data)
                               : Dispatch::Location();
}

}  // namespace

Plan::Plan(Context& context, const Signature& signature) : context_(context), frames_(signature) {
  if (!frames_.has_work()) return;
  try {
    for (const Layout& output : frames_.call().outputs) context.require_room(output.extent_bytes());
    add_routine(*this, frames_.call().op, ops::kAllOps);
    if (!traits().has_f64 && std::ranges::any_of(dispatches_, &Dispatch::needs_f64)) {
      throw Error(
          ErrorKind::kUnsupported, traits().name,
          " can store, move and convert float64, but its adapter can't compute in it; use float32");
    }
  } catch (const Error& error) {
    throw named(error);
  }
}

Error Plan::named(const Error& error) const {
  if (error.kind() == ErrorKind::kSessionEnded) return error;
  return Error(error.kind(), frames_.call().info().name, ": ", error.what());
}

Array Plan::array_at(std::size_t place, const kernels::Array& array) const {
  const Shape sizes(array.sizes.begin(), array.sizes.end());
  const Shape strides(array.strides.begin(), array.strides.end());
  require_countable(array.count());
  require_countable(Index(Layout(DType::kU8, sizes, strides).extent_bytes()));
  return {array.dtype, array.count() > 0 ? std::optional(place) : std::nullopt, sizes, strides};
}

Array Plan::input(std::size_t slot) const {
  const bool is_list = arguments().count() > 0 && !arguments().list(0).empty();
  const bool is_tensor = is_list || (slot < arguments().count() && arguments().is_tensor(slot));
  return is_tensor ? array_at(slot, arguments().array(slot)) : Array{dtype()};
}

Array Plan::output(std::size_t index) const {
  if (index >= frames_.call().outputs.size()) return {};
  return array_at(arguments().slots.size() + index, arguments().outputs.at(index));
}

Array Plan::scratch(DType dtype, const Shape& sizes) {
  const Shape strides = contiguous_strides(sizes);
  Array array = array_at(first_scratch() + scratch_bytes_.size(), {nullptr, dtype, sizes, strides});
  scratch_bytes_.push_back(array.count() * array.size_bytes());
  return array;
}

// Its first word says whether it is raised, and its last two have the value. Narrow elements are
// bound as atomic words.
Array Plan::fault(ErrorKind kind, std::string message) {
  fault_ = {scratch_bytes_.size(), kind, std::move(message)};
  return scratch(DType::kU8, {sizeof(kernels::Fault)});
}

void Plan::run(Call& call) try {
  Locator locator(context_, first_scratch());
  if (frames_.call().outputs.empty()) locator.protect(std::get<View>(call.operands.front()).buffer);
  const kernels::Frame frame = frames_.bind(
      call, [&](std::uint64_t size_bytes) { return context_.allocate(size_bytes); },
      std::bind_front(&Locator::locate, &locator));
  std::vector<Dispatch::Location> locations;
  locations.reserve(first_scratch() + scratch_bytes_.size());
  for (const kernels::Frame::Slot& slot : frame.slots) locations.push_back(location_of(slot.array));
  for (const kernels::Array& output : frame.outputs) locations.push_back(location_of(output));

  const auto lock = context_.lock();
  std::vector<std::unique_ptr<Memory>> scratch;
  for (const std::uint64_t size_bytes : scratch_bytes_)
    locations.push_back({scratch.emplace_back(context_.allocate(size_bytes))->pages});
  if (fault_) context_.queue().clear(*scratch[fault_->scratch]->pages.front());
  for (Dispatch& dispatch : dispatches_)
    dispatch.run(frame, locations, traits(), context_.pipelines(), context_.queue());
  if (fault_) report_fault(*fault_, *scratch[fault_->scratch], call);
} catch (const Error& error) {
  throw named(error);
}

void Plan::report_fault(const Fault& fault, Memory& flag, Call& call) {
  const auto readback = std::make_shared<Readback>(context_.begin_read(flag, 0, flag.size_bytes));
  // A check that is not taken throws within `run`, which adds the name.
  const std::string prefix = call.takes_check ? concat(frames_.call().info().name, ": ") : "";
  call.add_check([&context = context_, readback, fault, prefix] {
    kernels::Fault found;
    context.end_read(*readback, {reinterpret_cast<char*>(&found), sizeof found});
    if (found.raised != 0) throw Error(fault.kind, prefix, fault.message, " ", found.value);
  });
}

}  // namespace teletensor::wgpu
