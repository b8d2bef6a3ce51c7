// An op library is a shared library that registers ops with PyTorch's dispatcher. A worker loads
// those that its operator has listed, and its client may then run their ops. No client ever names
// or supplies one.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor::libtorch {

// As in Plugin.
std::vector<std::filesystem::path> find_op_libraries(const OpLibraries& wanted);
void load_op_libraries();
void check_op_libraries(const ReportFinding& report);

// Libraries that were built against PyTorch name libtorch.so, and count on Python's `import torch`
// to have loaded it.
void load_libtorch();

// `name` has no overload.
bool is_library_op(std::string_view name);

// Why a foreign op can't be run, when the server has no such op or has it with that other schema.
Error missing_library_op(std::string_view name, std::string_view other_schema = {});

}  // namespace teletensor::libtorch
