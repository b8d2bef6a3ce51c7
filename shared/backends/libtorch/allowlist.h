// Of ATen's ops, a client may run only those in allowed_ops.txt, which the build embeds.
#pragma once

#include <string_view>

namespace teletensor::libtorch {

// `name` has its namespace but no overload: "aten::add".
bool is_allowed(std::string_view name);

// Whether an op is neither ATen's nor our own. A server runs it only from one of its op libraries.
inline bool is_foreign_op(std::string_view name) {
  return !name.starts_with("aten::") && !name.starts_with("teletensor::");
}

}  // namespace teletensor::libtorch
