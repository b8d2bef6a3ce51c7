// Precompiled for the PyTorch device's bindings, which a wheel has for each Python and each torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "tools/precompiled/aten.h"
