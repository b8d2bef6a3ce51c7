// Pinned memory makes no transfer faster, but as with CUDA it is what a `non_blocking` read may go
// on filling after the call has returned.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>

#include "client/python/device/storages.h"

namespace teletensor::device {

at::HostAllocator& pinned_allocator();
// Takes the start of a storage.
bool is_pinned(const void* data);

// Starts to fill a dense tensor, unless it is not pinned. Until that is done, every bit of it is
// set, so that reading too early gives NaN or -1 rather than something plausible.
bool start_read(const at::Tensor& into, const RemoteStorage& from, std::uint64_t offset_bytes);

// Waits for the reads that have been started into a tensor's storage.
void finish_reads(const at::Tensor& tensor);

}  // namespace teletensor::device
