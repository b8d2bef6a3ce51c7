// Calls of the graphs that a server has compiled.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

void define_compiled(pybind11::module_& module);

}  // namespace teletensor::device
