// The Remote device: a Backend that forwards each call over a connection.
#pragma once

#include "client/connection/connection.h"
#include "client/cpp/state.h"

namespace teletensor::detail {

// Of a Remote device.
client::Connection& connection_of(const DeviceState& device);

}  // namespace teletensor::detail
