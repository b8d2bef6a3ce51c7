// These throw the runtime's statuses as Errors. The GPU concerned must be current.
#pragma once

#include "shared/backends/gpu/vendor.h"
#include "shared/base/error.h"

namespace teletensor::gpu {

// `doing` completes "CUDA failed to" or "HIP failed to". An error that ruins the context gives
// kSessionEnded.
void check(cudaError_t status, std::string_view doing);

// For a query: false if the work is not complete.
bool is_ready(cudaError_t status);

// For an allocation: false if the GPU has no room.
bool has_allocated(cudaError_t status);

// For a destructor, which has no one to tell. An error that lasts is seen by the next call.
void drop(cudaError_t status) noexcept;

// Comes before a launch, whose status is the thread's last error. A library that shares the runtime
// may have left one there that it has dealt with.
void forget_last_error() noexcept;

// Throws if the context is ruined.
void require_context();

// A library's failure, unless a ruined context is behind it.
[[noreturn]] void fail(std::string_view library, std::string_view doing, std::string_view why,
                       bool out_of_memory);

}  // namespace teletensor::gpu
