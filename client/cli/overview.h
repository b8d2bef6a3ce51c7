// These are `status` and `top` as a user sees them from any machine: how busy the devices are, and
// the user's own share.
#pragma once

#include "shared/net/link.h"

namespace teletensor::client {

void print_overview(const net::Link& link, bool as_json);

// It goes on until it is interrupted. Unless the output is a terminal, it prints one frame.
void watch_overview(const net::Link& link);

}  // namespace teletensor::client
