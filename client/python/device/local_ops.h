// Ops that only allocate, or only change how a tensor views its storage, run in the client. A
// server never hears of a view.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// Keeps the bytes that fit.
void resize_storage(const c10::Storage& storage, std::size_t size_bytes);

// Grows the storage if the new layout needs more of it.
void resize_tensor(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides);

void register_local_ops(torch::Library& aten);

}  // namespace teletensor::device
