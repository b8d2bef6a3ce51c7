// This hangs an object on a tensor's memory, so that it lasts until the client frees that tensor. A
// forward op keeps in this way what its backward op needs and the client knows nothing of. A copy
// of the tensor, as activation offloading makes, has no such object.
#pragma once

#include <ATen/core/Tensor.h>

namespace teletensor::libtorch {

template <class Object>
struct Attachment {
  static void destroy(void* attachment) { delete static_cast<Attachment*>(attachment); }

  Object object;
  at::Tensor owner;  // Of the memory.
};

// Returns the same values in the same memory. The tensor must be contiguous.
template <class Object>
at::Tensor attach(const at::Tensor& tensor, Object object) {
  c10::DataPtr memory(tensor.data_ptr(), new Attachment<Object>{std::move(object), tensor},
                      Attachment<Object>::destroy, tensor.device());
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.nbytes(), std::move(memory));
  at::Tensor carrier = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                                tensor.key_set(), tensor.dtype());
  carrier.unsafeGetTensorImpl()->set_sizes_contiguous(tensor.sizes());
  return carrier;
}

// Null if it has none of that type.
template <class Object>
Object* attached_to(const at::Tensor& tensor) {
  auto* const found =
      tensor.storage().data_ptr().cast_context<Attachment<Object>>(Attachment<Object>::destroy);
  return found != nullptr ? &found->object : nullptr;
}

}  // namespace teletensor::libtorch
