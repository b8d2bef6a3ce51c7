// This does a node's collectives with NCCL, or with AMD's RCCL, which has the same interface.
//
// Each end has a thread, a stream and a non-blocking communicator of its own. So the caller never
// waits, one caller can serve several GPUs without NCCL's groups, and an end that waits for a lost
// peer can still be aborted. The deadline is the caller's, who destroys the end. The threads
// launch in the order that runtime/launch_order.h keeps.
#pragma once

#include "shared/backends/gpu/runtime/gpu.h"

namespace teletensor::gpu {

std::unique_ptr<NodeCollective> make_nccl_end(RuntimeGpu& gpu, std::size_t index, std::size_t count,
                                              Locate locate);

}  // namespace teletensor::gpu
