// This finds the server name in the first record of a TLS connection, without starting a handshake,
// so that the socket can be handed to the process that holds the right key.
#pragma once

#include <string>
#include <string_view>

namespace teletensor::net {

// How many more bytes complete the first record; 0 also if these bytes are not TLS.
std::size_t missing_hello_bytes(std::string_view received);

// Empty if the record names no server or is not a ClientHello.
std::string server_name_in(std::string_view record);

}  // namespace teletensor::net
