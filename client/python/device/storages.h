// A remote tensor's storage has no bytes on this machine. These allocate such storages for PyTorch,
// and find the record behind one.
#pragma once

#include <ATen/core/Tensor.h>

#include "client/python/device/devices.h"

namespace teletensor::device {

const RemoteStorage& remote_storage(const c10::Storage& storage);
// Null for a storage that was not allocated here, such as a fake tensor's.
const RemoteStorage* find_own_storage(const c10::Storage& storage);
// Where the tensor starts within the server's storage.
std::uint64_t offset_bytes(const at::Tensor& tensor);

// Takes ownership of a storage that an op has made on the server.
c10::Storage adopt_storage(Device& device, StorageId id, std::size_t size_bytes);
c10::Storage allocate_storage(Device& device, std::size_t size_bytes);

// These come before and after a call that allocates. They wait only if the memory may be lacking,
// and the second then throws if it was.
void make_room(Device& device, std::int64_t size_bytes);
void confirm_room(Device& device);

// Allocates on the current device.
c10::Allocator& allocator();

}  // namespace teletensor::device
