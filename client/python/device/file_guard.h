// On a local device a failed op stops the program before it can overwrite its last good checkpoint.
// So before a thread that has used the device overwrites or deletes a file, it waits for the
// verdict on its ops, and a failure is raised in place of that.
#pragma once

namespace teletensor::device {

// Set once a thread has sent an op.
inline thread_local bool has_used_device = false;

// Waits, unless all of the ops are known to have succeeded. A server that is lost, or has been
// silent for 10 s, doesn't stop the program from writing down what it has.
void raise_pending_failure();
// For each turn of a blocked thread. It throws if the wait is that one, and its time is up.
void limit_wait_for_file();

// Has that called by Python's `open`, `os.replace`, `os.remove` and what is built on them.
void guard_files();

}  // namespace teletensor::device
