// This captures a function of remote tensors, for `teletensor._programs`. Unlike a graph, it takes
// other tensors at each call and returns new ones.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

// Adds the class `Program`, and `program_key`.
void define_program(pybind11::module_& module);

}  // namespace teletensor::device
