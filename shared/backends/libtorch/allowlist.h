// A client may run only the ops in allowed_ops.txt, which the build embeds.
#pragma once

#include <string_view>

namespace teletensor::libtorch {

// `name` has its namespace but no overload: "aten::add".
bool is_allowed(std::string_view name);

}  // namespace teletensor::libtorch
