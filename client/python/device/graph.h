// A graph is a captured program whose tensors stay the same from one replay to the next, as a CUDA
// graph's do. It stands behind `torch.remote.Graph` and `torch.accelerator.Graph`.
#pragma once

namespace teletensor::device {

// Makes it the one that `torch.accelerator` uses, where PyTorch has such a thing.
void register_graph();

}  // namespace teletensor::device
