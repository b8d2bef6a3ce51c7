// Runs one signature through ATen's dispatcher.
#pragma once

#include <c10/core/Storage.h>

#include "shared/backends/backend.h"

namespace teletensor::libtorch {

// ATen can't resize this memory, so no kernel can outgrow what the worker has accounted for.
struct TorchBuffer final : Buffer {
  explicit TorchBuffer(c10::Storage memory) : storage(std::move(memory)) {
    storage.unsafeGetStorageImpl()->set_resizable(false);
  }

  c10::Storage storage;
};

// It throws ATen's own errors.
std::unique_ptr<Buffer> allocate_buffer(c10::Device device, std::uint64_t size_bytes);

// For an op of either namespace.
std::unique_ptr<Kernel> prepare_kernel(const Signature& signature, c10::Device device);

}  // namespace teletensor::libtorch
