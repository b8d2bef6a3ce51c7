// Tensors to and from host memory, and between devices.

#include "client/cpp/transfer.h"

#include "client/cpp/devices/remote.h"
#include "client/cpp/ops/checks.h"
#include "client/group/routes.h"

namespace teletensor {

using namespace detail;

namespace {

constexpr std::uint64_t kPieceBytes = std::uint64_t{16} << 20;

// Where a contiguous tensor's bytes are.
struct Extent {
  explicit Extent(const Tensor& contiguous)
      : tensor(contiguous),
        backend(*state_of(tensor).storage->device->backend),
        buffer(state_of(tensor).storage->buffer.get()),
        offset_bytes(state_of(tensor).offset * info(tensor.dtype()).size_bytes),
        size_bytes(contiguous_layout(tensor.dtype(), tensor.shape()).extent_bytes()) {}

  Tensor tensor;
  Backend& backend;
  Buffer* buffer;
  std::uint64_t offset_bytes;
  std::uint64_t size_bytes;
};

Extent readable(const Tensor& tensor) {
  check_limits();
  if (tensor.device().kind() == DeviceKind::kCapture) {
    throw Error(ErrorKind::kUnsupported, describe(tensor),
                " is on a Capture device, which runs nothing, so it has no values; finish the "
                "graph and run it on another device");
  }
  if (tensor.is_quantized()) {
    throw Error(ErrorKind::kType, describe(tensor),
                " has no plain bytes; use dequantize or quantized_parts");
  }
  return Extent(tensor.detach().contiguous());
}

std::span<char> checked_room(const Extent& from, std::span<std::byte> into) {
  require(into.size() == from.size_bytes, "read_bytes", Described{from.tensor}, " takes ",
          from.size_bytes, " bytes, not ", into.size());
  return {reinterpret_cast<char*>(into.data()), into.size()};
}

// Whether one backend's own ops can read both devices' memory.
bool share_backend(const DeviceState& a, const DeviceState& b) {
  const auto family = [](const DeviceState& device) {
    return device.name.substr(0, device.name.find(':'));
  };
  if (a.kind == DeviceKind::kRemote || a.kind == DeviceKind::kCapture)
    return a.backend == b.backend;
  return a.kind == b.kind && family(a) == family(b);
}

bool are_remote(const DeviceState& a, const DeviceState& b) {
  return a.kind == DeviceKind::kRemote && b.kind == DeviceKind::kRemote;
}

void check_move(const Tensor& tensor, const DeviceState& from, const DeviceState& to) {
  const auto refuse = [&](std::string_view why) {
    return Error(ErrorKind::kUnsupported, "to_device: ", describe(tensor), " can't move from ",
                 from.name, " to ", to.name, ": ", why);
  };
  if (from.kind == DeviceKind::kCapture)
    throw refuse("a captured tensor has no values; finish the graph and run it there");
  if (to.kind == DeviceKind::kCapture && tensor.context().is_enabled()) {
    throw refuse("it has autodiff enabled, which Capture lacks; move with_context({}) of it");
  }
  if (share_backend(from, to)) return;
  if (are_remote(from, to)) return;
  if (tensor.context().checkpointing() == autodiff::Checkpointing::kCustom &&
      kFloats.contains(tensor.dtype())) {
    throw refuse(
        "a custom checkpointing rule can't cross backends; give it another context with "
        "with_context");
  }
}

Tensor through_host(const Tensor& tensor, const Device& device) {
  const Extent from = readable(tensor);
  const Extent to(allocate(device, tensor.dtype(), tensor.shape()));
  if (to.size_bytes == 0) return to.tensor;
  if (char* const address = host_address(to.tensor)) {
    from.backend.read(*from.buffer, from.offset_bytes, {address, to.size_bytes});
    return to.tensor;
  }
  std::uint64_t done = 0;
  read_pieces(from.tensor, [&](std::string_view piece) {
    to.backend.write(*to.buffer, done, piece);
    done += piece.size();
  });
  return to.tensor;
}

Tensor between_sessions(const Tensor& tensor, const Device& device) {
  const Tensor source = readable(tensor).tensor;
  Tensor target = allocate(device, tensor.dtype(), tensor.shape());
  if (const Region from = region_of(source); from.size_bytes > 0) {
    client::transfer(connection_of(*state_of(source).storage->device), place_of(from),
                     connection_of(*Internals::state(device)), place_of(region_of(target)),
                     from.size_bytes);
  }
  return target;
}

// The result takes `device`'s context.
Tensor moved(const Tensor& tensor, const Device& device) {
  const TensorState& state = state_of(tensor);
  if (state.codes) {
    const QuantizedParts& parts = state.codes->parts;
    return with_parts(tensor, moved(parts.packed, device), moved(parts.scales, device));
  }
  const DeviceState& from = *state.storage->device;
  const DeviceState& to = *Internals::state(device);
  if (share_backend(from, to)) return run("cast", {tensor, tensor.dtype()}, {.device = &device});
  return are_remote(from, to) ? between_sessions(tensor, device) : through_host(tensor, device);
}

}  // namespace

Region detail::region_of(const Tensor& contiguous) {
  const Extent extent(contiguous);
  return extent.size_bytes > 0 ? Region{extent.buffer, extent.offset_bytes, extent.size_bytes}
                               : Region();
}

char* detail::host_address(const Tensor& tensor) {
  const TensorState& state = state_of(tensor);
  Buffer* const buffer = state.storage->buffer.get();
  char* const start =
      buffer != nullptr ? state.storage->device->backend->host_address(*buffer) : nullptr;
  return start != nullptr && tensor.numel() > 0
             ? start + (state.offset * info(state.dtype).size_bytes)
             : nullptr;
}

void detail::write_pieces(const Tensor& to, const std::function<void(std::span<char>)>& produce) {
  const Extent target(to);
  char* const address = host_address(to);
  std::vector<char> staged(address != nullptr ? 0 : std::min(kPieceBytes, target.size_bytes));
  for (std::uint64_t done = 0; done < target.size_bytes; done += kPieceBytes) {
    check_limits();
    const std::size_t size = std::min(kPieceBytes, target.size_bytes - done);
    produce({address != nullptr ? address + done : staged.data(), size});
    if (address == nullptr)
      target.backend.write(*target.buffer, target.offset_bytes + done, {staged.data(), size});
  }
}

void detail::read_pieces(const Tensor& from, const std::function<void(std::string_view)>& consume) {
  const Extent source = readable(from);
  const char* const address = host_address(source.tensor);
  std::vector<char> staged(address != nullptr ? 0 : std::min(kPieceBytes, source.size_bytes));
  for (std::uint64_t done = 0; done < source.size_bytes; done += kPieceBytes) {
    check_limits();
    const std::size_t size = std::min(kPieceBytes, source.size_bytes - done);
    if (address == nullptr)
      source.backend.read(*source.buffer, source.offset_bytes + done, {staged.data(), size});
    consume({address != nullptr ? address + done : staged.data(), size});
  }
}

Tensor Tensor::from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype,
                          const Device& device) {
  const Layout layout = naming("from", [&] { return contiguous_layout(dtype, shape); });
  require(layout.extent_bytes() == bytes.size(), "from", layout, " takes ", layout.extent_bytes(),
          " bytes, but the values have ", bytes.size());
  const Extent to(allocate(device, dtype, shape));
  if (!bytes.empty())
    to.backend.write(*to.buffer, 0, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  return to.tensor;
}

void Tensor::require_one_element() const {
  require(numel() == 1, "item", Described{*this}, " is not one number; use to_vector");
}

Tensor Tensor::as_plain(DType dtype) const {
  return (is_quantized() ? dequantize(detach()) : detach()).astype(dtype);
}

void Tensor::read_bytes(std::span<std::byte> into) const {
  const Extent from = readable(*this);
  const std::span<char> room = checked_room(from, into);
  if (!room.empty()) from.backend.read(*from.buffer, from.offset_bytes, room);
}

void Tensor::read_bytes_later(std::span<std::byte> into,
                              const std::function<void(std::exception_ptr)>& done) const {
  const Extent from = readable(*this);
  const std::span<char> room = checked_room(from, into);
  if (room.empty()) return done(nullptr);
  from.backend.read_later(*from.buffer, from.offset_bytes, room, done);
}

Tensor Tensor::to_device(const Device& device) const {
  const Device home = this->device();
  if (device == home) return *this;
  check_move(*this, *Internals::state(home), *Internals::state(device));
  return record(
      "to_device", Cost::kCostly, ops::kNothing, {*this},
      [target = device.with_autodiff(context())](const Tensors& in) {
        return moved(in[0], target);
      },
      [home](const Saved& s) { return Tensors{moved(s.grad, home)}; });
}

}  // namespace teletensor
