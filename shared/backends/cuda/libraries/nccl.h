// This does a node's collectives with NCCL.
//
// Each end has a thread, a stream and a non-blocking communicator of its own. So the caller never
// waits, one caller can serve several GPUs without NCCL's groups, and an end that waits for a lost
// peer can still be aborted. The deadline is the caller's, who destroys the end. The threads
// launch in the order that runtime/launch_order.h keeps.
#pragma once

#include "shared/backends/cuda/runtime/gpu.h"

namespace teletensor::cuda {

std::unique_ptr<NodeCollective> make_nccl_end(CudaGpu& gpu, std::size_t index, std::size_t count,
                                              Locate locate);

}  // namespace teletensor::cuda
