// A local group's peers are all devices of this process. It needs no thread of their own: a call
// runs on the thread of the last peer to make it.
#pragma once

#include "client/cpp/state.h"
#include "client/group/group.h"

namespace teletensor::detail {

// Gives each device's handle on a new group, by rank.
std::vector<std::shared_ptr<client::Group>> form_local_group(
    const std::vector<DevicePointer>& devices,
    const std::shared_ptr<const collective::Roster>& roster);

}  // namespace teletensor::detail
