// A real `teletensor serve`, found on the PATH, that stops with the test program.
#pragma once

#include "shared/net/link.h"

namespace teletensor::testing {

// Starts the server on first use.
const net::Link& server_link();

}  // namespace teletensor::testing
