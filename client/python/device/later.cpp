#include "client/python/device/later.h"

namespace teletensor::device {

void define_later(pybind11::module_& /*module*/) {}

}  // namespace teletensor::device
