#include "client/python/device/copy.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/empty_like.h>

#include "client/connection/uninterrupted.h"
#include "client/group/routes.h"
#include "client/python/device/capturing.h"
#include "client/python/device/forward.h"
#include "client/python/device/observer.h"
#include "client/python/device/pinned.h"
#include "client/python/device/profiling.h"
#include "client/python/device/python.h"
#include "client/python/device/rollback.h"
#include "client/python/device/stopwatch.h"
#include "client/python/device/storages.h"
#include "client/python/device/upload_watch.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::device {
namespace {

using at::Tensor;

// A copy that needs rearranging or converting is staged in pieces of at most this size.
constexpr std::size_t kStagingBytes = std::size_t{16} << 20;
// A transfer of no more than this is one step on the wire, and so can't be interrupted halfway.
constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

const RemoteStorage& storage_of(const Tensor& tensor) { return remote_storage(tensor.storage()); }
client::Stream& stream_of(const Tensor& tensor) { return storage_of(tensor).device->stream(); }

// Whether one's bytes can be copied straight into the other's.
bool same_bytes(const Tensor& one, const Tensor& other) {
  for (std::int64_t axis = 0; axis < one.dim(); ++axis) {
    if (one.size(axis) > 1 && one.stride(axis) != other.stride(axis)) return false;
  }
  return one.is_non_overlapping_and_dense() && one.scalar_type() == other.scalar_type() &&
         one.is_conj() == other.is_conj() && one.is_neg() == other.is_neg();
}

bool is_same_view(const Tensor& one, const Tensor& other) {
  return one.is_alias_of(other) && one.storage_offset() == other.storage_offset() &&
         one.sizes() == other.sizes() && one.strides() == other.strides() &&
         one.scalar_type() == other.scalar_type() && one.is_conj() == other.is_conj() &&
         one.is_neg() == other.is_neg();
}

void copy_on_server(const Tensor& to, const Tensor& from) {
  static const Op kCopy("aten::copy_");
  torch::jit::Stack stack = {to, from, false};
  forward(kCopy, stack);
}

void download(const Tensor& to, const Tensor& from, bool non_blocking,
              bool all_or_nothing = false) {
  const RemoteStorage& storage = storage_of(from);
  if (const Tensor known = known_values(from, stream_of(from).failures());
      known.defined() && stream_of(from).can_skip_read()) {
    std::memcpy(to.mutable_data_ptr(), known.const_data_ptr(), to.nbytes());
    return;
  }
  observed(to.dim() == 0 ? "item" : "download", *storage.device, to.nbytes(), [&] {
    const Launch launch(*storage.device, "Memcpy DtoH");
    if (non_blocking && start_read(to, storage, offset_bytes(from))) return;
    stream_of(from).download(storage.id(Access::kRead), offset_bytes(from),
                             {static_cast<char*>(to.mutable_data_ptr()), to.nbytes()},
                             all_or_nothing);
  });
}

void upload(const Tensor& to, const Tensor& from) {
  const bool keeps = can_keep_values(to);
  const std::uint64_t failures = stream_of(to).failures();
  observed("upload", *storage_of(to).device, from.nbytes(), [&] {
    const Launch launch(*storage_of(to).device, "Memcpy HtoD");
    const UploadWatch watch(stream_of(to), from.nbytes());
    stream_of(to).upload(storage_of(to).id(Access::kOverwrite), offset_bytes(to),
                         {static_cast<const char*>(from.const_data_ptr()), from.nbytes()},
                         std::make_shared<c10::Storage>(from.storage()));
    watch.finish();
  });
  if (keeps) keep_values(to, from, failures);
}

// A tensor beside `neighbour` whose elements lie as those of `pattern` do, or would if it were
// dense.
Tensor remote_twin(const Tensor& pattern, at::ScalarType dtype, const Tensor& neighbour) {
  const Layout layout(libtorch::from_aten(dtype), pattern.sizes().vec(),
                      libtorch::result_layout(pattern).strides());
  return libtorch::view_of(allocate_storage(*storage_of(neighbour).device, layout.extent_bytes()),
                           layout);
}

// Values cross the wire in the narrower of the two dtypes.
at::ScalarType wire_dtype(const Tensor& to, const Tensor& from) {
  return (to.itemsize() < from.itemsize() ? to : from).scalar_type();
}

// One side is on this machine.
void copy_piece(const Tensor& to, const Tensor& from, bool non_blocking) {
  const at::ScalarType dtype = wire_dtype(to, from);
  const bool down = from.is_privateuseone();
  const Tensor& host = down ? to : from;
  const Tensor& remote = down ? from : to;
  const bool usable = host.is_cpu() && host.is_non_overlapping_and_dense() &&
                      host.scalar_type() == dtype && !host.is_conj() && !host.is_neg();
  const Tensor staged = usable ? host : at::empty_like(host, at::device(at::kCPU).dtype(dtype));
  const Tensor twin = same_bytes(remote, staged) ? remote : remote_twin(staged, dtype, remote);
  if (down) {
    if (!twin.is_same(from)) copy_on_server(twin, from);
    download(staged, twin, non_blocking && usable);
    if (!usable) to.copy_(staged);
  } else {
    if (!usable) staged.copy_(from);
    upload(twin, staged);
    if (!twin.is_same(to)) copy_on_server(to, twin);
  }
}

void copy_between_sessions(const Tensor& to, const Tensor& from) {
  const at::ScalarType dtype = wire_dtype(to, from);
  const bool ready =
      same_bytes(to, from) || (from.is_non_overlapping_and_dense() && from.scalar_type() == dtype &&
                               !from.is_conj() && !from.is_neg());
  const Tensor sent = ready ? from : remote_twin(to, dtype, from);
  if (!ready) copy_on_server(sent, from);
  const Tensor received = same_bytes(to, sent) ? to : remote_twin(sent, dtype, to);
  client::transfer(storage_of(sent).device->live_connection(), place_of(sent, Access::kRead),
                   storage_of(received).device->live_connection(),
                   place_of(received, Access::kOverwrite), sent.nbytes());
  if (!received.is_same(to)) copy_on_server(to, received);
}

void copy_in_pieces(const Tensor& to, const Tensor& from, bool non_blocking) {
  if ((to.is_cpu() || from.is_cpu()) && same_bytes(to, from)) {
    to.is_cpu() ? download(to, from, non_blocking) : upload(to, from);
  } else if (std::min(to.nbytes(), from.nbytes()) <= kStagingBytes) {
    copy_piece(to, from, non_blocking);
  } else {
    // Halving the host's outermost axis keeps its pieces dense if it is.
    const Tensor& host = to.is_cpu() ? to : from;
    std::int64_t outer = -1;
    for (std::int64_t axis = 0; axis < host.dim(); ++axis) {
      if (host.size(axis) > 1 && (outer < 0 || host.stride(axis) > host.stride(outer)))
        outer = axis;
    }
    const std::int64_t half = host.size(outer) / 2;
    copy_in_pieces(to.slice(outer, 0, half), from.slice(outer, 0, half), non_blocking);
    copy_in_pieces(to.slice(outer, half), from.slice(outer, half), non_blocking);
  }
}

// This lifts a storage's poison, and changes none of its bytes.
void revive_if_covered(const Tensor& to) {
  if (to.is_non_overlapping_and_dense() && std::cmp_equal(to.nbytes(), storage_of(to).size_bytes))
    stream_of(to).send(instruction::Revive{storage_of(to).id(Access::kRead)});
}

// How many bytes it would be quick to complete, after an interruption.
double quick_bytes(const Device& device) {
  const double rate = device.stream().upload_bytes_per_second();
  return rate < client::kFastBytesPerSecond ? std::max(rate, double(kChunkBytes)) : HUGE_VAL;
}

// After Ctrl-C a tensor that had values has all of the old ones or all of the new. An upload goes
// to new tensors, which can be given up, until what is left of it is quick to complete.
void upload_all_or_nothing(const Tensor& to, const Tensor& from) {
  const Device& device = *storage_of(to).device;
  if (storage_of(to).known.is_blank()) {
    revive_if_covered(to);
    return copy_in_pieces(to, from, /*non_blocking=*/false);
  }
  const bool can_cut = to.nbytes() > kChunkBytes && same_bytes(to, from);
  Tensor rest = can_cut ? to.as_strided({to.numel()}, {1}) : to;
  Tensor source = can_cut ? from.as_strided({from.numel()}, {1}) : from;
  std::vector<std::pair<Tensor, Tensor>> staged;
  while (rest.defined() && rest.nbytes() > kChunkBytes) {
    const double slow_bytes = double(rest.nbytes()) - quick_bytes(device);
    if (slow_bytes <= 0) break;
    const auto chunks =
        std::int64_t(std::ceil(std::min<double>(slow_bytes, kStagingBytes) / kChunkBytes));
    const std::int64_t count = chunks * std::int64_t(kChunkBytes / to.itemsize());
    const Tensor part = can_cut ? rest.slice(0, 0, count) : rest;
    if (!device.account().has_room(std::int64_t(part.nbytes()))) break;
    const Tensor& twin = staged.emplace_back(part, remote_twin(part, to.scalar_type(), to)).second;
    copy_in_pieces(twin, can_cut ? source.slice(0, 0, count) : source, /*non_blocking=*/false);
    rest = can_cut ? rest.slice(0, count) : Tensor();
    source = can_cut ? source.slice(0, count) : Tensor();
  }
  device.stream().wait_for_credit();
  const client::Uninterrupted uninterrupted;
  revive_if_covered(to);
  for (const auto& [part, twin] : staged) copy_on_server(part, twin);
  if (rest.defined() && rest.numel() > 0) copy_in_pieces(rest, source, /*non_blocking=*/false);
  if (uninterrupted.interruption) std::rethrow_exception(uninterrupted.interruption);
}

// As the result of `.cpu()` is, until that returns.
bool is_unseen(const Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && !is_visible(tensor);
}

// The same holds for a tensor of this machine, also if the link is lost.
void download_all_or_nothing(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.nbytes() <= kChunkBytes || non_blocking || is_unseen(to))
    return copy_in_pieces(to, from, non_blocking);
  if (to.is_cpu() && same_bytes(to, from))
    return download(to, from, /*non_blocking=*/false, /*all_or_nothing=*/true);
  const Tensor staged = at::empty_like(to, at::device(at::kCPU).dtype(wire_dtype(to, from)));
  copy_in_pieces(staged, from, /*non_blocking=*/false);
  to.copy_(staged);
}

void copy_across_link(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.is_privateuseone()) return download_all_or_nothing(to, from, non_blocking);
  if (from.is_privateuseone()) return copy_between_sessions(to, from);
  if (from.is_cpu())
    observed("synchronize", *storage_of(to).device, 0, [&] { finish_reads(from); });
  upload_all_or_nothing(to, from);
}

// An upload takes the values as they are during the call, and never waits for the server.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  const Stopwatch stopwatch;
  TORCH_CHECK_NOT_IMPLEMENTED(
      to.layout() == at::kStrided && from.layout() == at::kStrided && !to.is_quantized() &&
          !from.is_quantized(),
      "a remote tensor can be copied only to or from one of its own layout; use to_dense() or "
      "dequantize()");
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_meta()) return to;
  if (from._is_zerotensor()) return to.zero_();
  if (is_same_view(to, from)) return to;
  at::assert_no_internal_overlap(to);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor source = from.sizes() == to.sizes() ? from : from.expand(to.sizes());
  if (to.numel() == 0) return to;
  raising_in_python([&] {
    if (to.is_privateuseone() && from.is_privateuseone() &&
        storage_of(to).device->connection == storage_of(from).device->connection) {
      copy_on_server(to, from);
    } else if (Capturing::current() != nullptr && !from.is_privateuseone()) {
      Capturing::current()->upload(to, from);
    } else if (from.numel() == to.numel()) {
      copy_across_link(to, source, non_blocking);
      finish_call(*storage_of(to.is_privateuseone() ? to : from).device);
    } else {
      to.copy_(from.to(to.device()));  // Broadcast after crossing.
    }
  });
  return to;
}

at::Scalar item(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const Tensor value = at::detail::empty_cpu({}, self.scalar_type());
  raising_in_python([&] {
    download(value, self, /*non_blocking=*/false);
    finish_call(*storage_of(self).device);
  });
  return at::native::_local_scalar_dense_cpu(value);
}

}  // namespace

client::Place place_of(const Tensor& tensor, Access access) {
  if (tensor.numel() == 0) return {};
  return {storage_of(tensor).id(access), offset_bytes(tensor)};
}

void register_copies(torch::Library& aten) {
  aten.impl("copy_", TORCH_FN(copy));
  aten.impl("_local_scalar_dense", TORCH_FN(item));
}

}  // namespace teletensor::device
