// A few ops need some work in the client before they can be sent, such as a resize, or a conversion
// to a dtype that a CPU server's kernel takes. Each is written here in terms of other ops.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

void register_composites(torch::Library& aten);

}  // namespace teletensor::device
