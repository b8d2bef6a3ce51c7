// The server writes its log to standard error.
#pragma once

namespace teletensor::server {

// As JSON, each line is an object with "time", "level" and "message".
void start_log(bool as_json);

}  // namespace teletensor::server
