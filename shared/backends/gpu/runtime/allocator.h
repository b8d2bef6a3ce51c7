// An Allocator is where a Pool gets its memory. A block is taken and given back in the order of one
// stream, whose work so far may go on using it. Any thread may call it, with the GPU current.
#pragma once

#include "shared/backends/gpu/runtime/handles.h"

namespace teletensor::gpu {

class Allocator {
 public:
  virtual ~Allocator() = default;

  // The size of the block that it would use for so many bytes.
  virtual std::uint64_t block_bytes(std::uint64_t size_bytes) const { return size_bytes; }
  // Null if the GPU has no room.
  virtual char* take(std::uint64_t block_bytes) = 0;
  virtual void give_back(char* block, std::uint64_t block_bytes) noexcept = 0;

  // What it has from the driver, in use or not.
  virtual std::uint64_t reserved_bytes() = 0;
  virtual std::uint64_t peak_reserved_bytes() = 0;
  virtual void reset_peak() = 0;
  // It keeps no freed block that would take it beyond this.
  virtual void cap(std::uint64_t size_bytes) = 0;
  // Waits for the stream, and returns the freed blocks to the driver.
  virtual void trim() = 0;

  // Lets another GPU copy straight to and from its memory, if that takes any step.
  virtual void open_to(int /*other_gpu*/) {}
};

// The vendor's folder chooses.
std::unique_ptr<Allocator> make_allocator(int gpu, cudaStream_t stream);

}  // namespace teletensor::gpu
