// These rules say which system calls a worker may not make, and seccomp enforces them.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor::server {

// From now on no thread of this process can start a program or a process, touch another one, or
// change a file's attributes. Nor can it make a socket, unless its plugin needs to. If programs are
// allowed, they get the same rules, and stay in this process's group. Throws why it can't.
void restrict_syscalls(const SandboxNeeds& needs, bool allows_programs);

}  // namespace teletensor::server
