#include "client/python/device/compiled.h"

namespace teletensor::device {

void define_compiled(pybind11::module_& /*module*/) {}

}  // namespace teletensor::device
