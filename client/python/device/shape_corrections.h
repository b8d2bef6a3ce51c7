// This corrects the ops whose shape functions in PyTorch are nearly right. Some of those describe
// only one kind of device, and some disagree with every kernel about a dtype, a size or an absent
// result.
#pragma once

#include "client/python/device/devices.h"
#include "client/python/device/op.h"

namespace teletensor::device {

// Makes what the shape function has given into what that device's kernel returns.
void correct_outputs(const Op& op, Arguments arguments, const Device& device, Outputs& outputs);

}  // namespace teletensor::device
