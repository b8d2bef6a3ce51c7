// Reads whose values arrive while the program goes on.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

void define_later(pybind11::module_& module);

}  // namespace teletensor::device
