// This kernel runs one signature through ATen's dispatcher.
#pragma once

#include <c10/core/Storage.h>

#include "shared/backends/libtorch/value_range.h"

namespace teletensor::libtorch {

// ATen can't resize this memory, so no kernel can outgrow what the worker has accounted for.
struct TorchBuffer final : Buffer {
  explicit TorchBuffer(c10::Storage memory) : storage(std::move(memory)) {
    storage.unsafeGetStorageImpl()->set_resizable(false);
  }

  // A tensor on this memory, which no other part of the call in hand has.
  at::Tensor view(const Layout& layout, std::int64_t offset);

  c10::Storage storage;
  std::unique_ptr<KnownRange> known_range;

 private:
  at::Tensor last_view_;
  int views_ = 0;
};

// It throws ATen's own errors.
std::unique_ptr<Buffer> allocate_buffer(c10::Device device, std::uint64_t size_bytes);

// For an op of either namespace. `gpu` is that device, or null for the CPU.
std::unique_ptr<Kernel> prepare_kernel(const Signature& signature, c10::Device device, Gpu* gpu);

}  // namespace teletensor::libtorch
