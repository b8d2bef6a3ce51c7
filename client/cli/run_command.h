// `teletensor run` is written in Python, so the command hands it over to the interpreter.
#pragma once

namespace teletensor::client {

// Returns unless the command is `run`.
void hand_run_to_python(int argc, char** argv);

}  // namespace teletensor::client
