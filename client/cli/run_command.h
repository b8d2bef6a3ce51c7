// `teletensor run` is written in Python, so the command hands it over to the interpreter.
#pragma once

namespace teletensor::client {

inline constexpr const char* kRunHelp = "Run a Python script that was written for CUDA on a server";

// Returns unless the command is `run`.
void hand_run_to_python(int argc, char** argv);

}  // namespace teletensor::client
