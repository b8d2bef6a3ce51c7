// These are reads whose values arrive while the program goes on, and what else a loop needs in
// order to run ahead of its server. `teletensor.later` and the package `_pacing` are made of them.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

// Adds the class `Read`, and a few functions.
void define_later(pybind11::module_& module);

}  // namespace teletensor::device
