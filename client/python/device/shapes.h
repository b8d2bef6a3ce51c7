// This works out a call's outputs without running it, by running it on meta tensors.
#pragma once

#include "client/python/device/devices.h"
#include "client/python/device/op.h"

namespace teletensor::device {

// All of the plan but its signature. When a shape function refuses the call the plan is to ask the
// server, whose real kernel then raises the real error, at the call.
Plan infer(const Op& op, Arguments arguments, const Device& device);

}  // namespace teletensor::device
