// The files that include this are compiled for each version of Python. The rest of the device is
// compiled once, and reaches Python through python.h.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

// Adds the class `Graph`.
void define_graph(pybind11::module_& module);
// Adds the class `OptimizerWatch`, which is made as a step begins.
void define_optimizer_watch(pybind11::module_& module);
// Adds what the profiler, the history of memory and the progress bar need.
void define_monitoring(pybind11::module_& module);

// A Python object for an undo log's entry, which any thread may drop.
std::shared_ptr<pybind11::object> shared_with_any_thread(pybind11::object object);

}  // namespace teletensor::device
