// This gives `teletensor._store` its entries and drafts; see client/store/store.h.
#pragma once

#include <pybind11/pybind11.h>

namespace teletensor::device {

void define_store(pybind11::module_& module);

}  // namespace teletensor::device
