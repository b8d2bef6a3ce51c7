// The dispatcher keeps every kernel that has been registered for an op, and where that was done,
// but offers no way to them. These reach in, and stop compiling if a later PyTorch moves them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace teletensor::device {

// The first kernel that was registered for that key, if it is compiled code. Otherwise null.
const c10::KernelFunction* find_oldest_compiled_kernel(const c10::OperatorHandle& op,
                                                       c10::DispatchKey key);

// Whether the kernel in force for that key was registered from Python.
bool has_python_kernel(const c10::OperatorHandle& op, c10::DispatchKey key);

}  // namespace teletensor::device
