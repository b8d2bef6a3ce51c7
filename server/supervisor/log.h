// The server's log, on standard error.
#pragma once

namespace teletensor::server {

// As JSON, each line is an object with "time", "level" and "message".
void start_log(bool as_json);

}  // namespace teletensor::server
