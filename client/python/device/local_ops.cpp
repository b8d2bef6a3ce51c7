#include "client/python/device/local_ops.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "client/python/device/python.h"
#include "client/python/device/rollback.h"
#include "client/python/device/storages.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::device {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::ScalarType checked_dtype(optional<at::ScalarType> dtype, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return raising_in_python(
      [&] { return libtorch::to_aten(libtorch::from_aten(c10::dtype_or_default(dtype))); });
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
             optional<at::Device> device, optional<bool> pin_memory,
             optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator(), kKeys, checked_dtype(dtype, pin_memory),
                                   format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> /*layout*/, optional<at::Device> device,
                     optional<bool> pin_memory) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator(), kKeys,
                                           checked_dtype(dtype, pin_memory));
}

Tensor zeros(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pin_memory) {
  return empty(sizes, dtype, layout, device, pin_memory, std::nullopt).zero_();
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  if (self.sizes() != sizes) resize_tensor(self, sizes, c10::contiguous_strides(sizes));
  if (format) {
    TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
    resize_tensor(self, sizes, at::detail::empty_meta(sizes, self.scalar_type(), format).strides());
  }
  return self;  // NOLINT(*-const-ref-from-parameter): ATen fixes the signature
}

void reallocate(const c10::Storage& storage, std::size_t size_bytes, bool can_be_undone) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const std::size_t old_bytes = storage.nbytes();
  const c10::Storage resized = raising_in_python(
      [&] { return allocate_storage(*remote_storage(storage).device, size_bytes); });
  if (const auto kept = static_cast<std::int64_t>(std::min(size_bytes, old_bytes)); kept > 0) {
    const Layout bytes(DType::kU8, {kept}, {1});
    libtorch::view_of(resized, bytes).copy_(libtorch::view_of(storage, bytes));
  }
  remote_storage(resized).born_at = remote_storage(storage).born_at;
  c10::DataPtr old_data = storage.set_data_ptr(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(size_bytes);
  if (can_be_undone) remember_memory(storage, std::move(old_data), old_bytes);
}

// Grows the storage, if that view of it for that tensor needs more.
void make_fit(const c10::Storage& storage, const Tensor& tensor, IntArrayRef sizes,
              IntArrayRef strides, std::int64_t offset) {
  if (std::ranges::count(sizes, 0) > 0) return;
  const std::size_t needed =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (needed > storage.nbytes())
    reallocate(storage, needed, storage.nbytes() > 0 || is_visible(tensor));
}

Tensor& set_view(Tensor& self, c10::Storage storage, std::int64_t offset, IntArrayRef sizes,
                 IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\"");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  TORCH_CHECK(strides.empty() || strides.size() == sizes.size(), "unequal size length (",
              sizes.size(), ") and stride length (", strides.size(), ")");
  at::detail::check_size_nonnegative(sizes);
  const at::DimVector own_sizes(sizes);
  const at::DimVector own_strides =
      strides.empty() ? c10::contiguous_strides(sizes) : at::DimVector(strides);
  make_fit(storage, self, own_sizes, own_strides, offset);
  raising_in_python([&] { remember_data(self, storage); });
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(IntArrayRef(own_sizes),
                                                    IntArrayRef(own_strides), offset);
  return self;
}

// Every in-place change of shape, such as `t_` or `squeeze_`, ends here.
const Tensor& restride(const Tensor& self, c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                       optional<c10::SymInt> offset) {
  raising_in_python([&] { remember_layout(self); });
  return at::native::as_strided__symint(self, sizes, strides, std::move(offset));
}

Tensor& set_storage(Tensor& self, c10::Storage storage) {
  const auto length = static_cast<std::int64_t>(storage.nbytes() / self.itemsize());
  return set_view(self, std::move(storage), 0, {length}, {});
}

Tensor& set_tensor(Tensor& self, const Tensor& source) {
  return set_view(self, source.storage(), source.storage_offset(), source.sizes(),
                  source.strides());
}

Tensor& set_nothing(Tensor& self) {
  return set_storage(self, allocate_storage(*remote_storage(self.storage()).device, 0));
}

// A session has one stream, and frees in its order.
void record_stream(Tensor& /*self*/, c10::Stream /*stream*/) {}

// nn.TransformerEncoder asks this before it turns a padded batch into a nested tensor.
bool can_nest(const Tensor& /*batch*/, const Tensor& /*mask*/) { return false; }

// Lets Module.to() change a parameter's data in place, so tied weights stay tied and an optimizer
// made earlier still holds the right tensors.
bool can_swap_data(const Tensor& self, const Tensor& from) {
  const auto plain = [](const Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (tensor.is_cpu() || tensor.is_cuda() || tensor.is_mps() || tensor.is_privateuseone());
  };
  if (!plain(self) || !plain(from)) return false;
  // Autograd asks this just before it swaps.
  if (from.has_storage() && !from.key_set().has(c10::DispatchKey::Python))
    raising_in_python([&] { remember_data(self, from.storage()); });
  return true;
}

}  // namespace

// A program empties a storage in order to free its memory, so that is final, and so is filling it
// again.
void resize_storage(const c10::Storage& storage, std::size_t size_bytes) {
  reallocate(storage, size_bytes, storage.nbytes() > 0 && size_bytes >= storage.nbytes());
}

void resize_tensor(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  make_fit(tensor.storage(), tensor, sizes, strides, tensor.storage_offset());
  raising_in_python([&] { remember_layout(tensor); });
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

void register_local_ops(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_efficientzerotensor", TORCH_FN(zeros));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_nothing));
  aten.impl("set_.source_Storage", TORCH_FN(set_storage));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_view));
  aten.impl("set_.source_Tensor", TORCH_FN(set_tensor));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  aten.impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(can_nest));
  aten.impl("record_stream", TORCH_FN(record_stream));
  aten.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("as_strided_", TORCH_FN(restride));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

}  // namespace teletensor::device
