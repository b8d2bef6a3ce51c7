// This keeps backward passes working on this machine's own GPU.
//
// Once a custom device has a name, PyTorch takes it for the process's only accelerator. Autograd
// then finds no stream for a node on CUDA or MPS, and asserts. It has no hook for this, so such
// nodes are relabelled as ours. They all get one stream, which leaves autograd nothing to order,
// and their ops run on the calling thread's current stream of their real device.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// While this is set, every remote device's stream is that of the first. It is for one thread.
bool& shares_one_stream();

// For the autograd key of each kind of local accelerator.
void register_local_backward(torch::Library& local_autograd);

// Relabels the graph behind those tensors if any of it is on a local accelerator, and says whether
// it is. The backward pass must then share one stream.
bool adopt_local_nodes(const std::vector<at::Tensor>& roots);

}  // namespace teletensor::device
