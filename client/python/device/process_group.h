// This is the `torch.distributed` backend. A rank is the session of its current device, and its
// calls go to that session's worker, which exchanges the tensors with the other ranks' workers.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

void define_process_group(pybind11::module_& module);

}  // namespace teletensor::device
