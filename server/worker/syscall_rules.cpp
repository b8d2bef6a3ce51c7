// It lists what is refused rather than what is allowed, since the makers of GPUs don't say what
// their libraries need.

#include "server/worker/syscall_rules.h"

#include <fcntl.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <memory>

#include "shared/base/error.h"
#include "shared/base/settings.h"

namespace teletensor::server {
namespace {

constexpr const char* kRefused =
    // Other processes.
    "ptrace process_vm_readv process_vm_writev process_madvise kcmp "
    "pidfd_open pidfd_getfd pidfd_send_signal tkill migrate_pages sched_setattr ioprio_set "
    // What Landlock doesn't cover.
    "chown fchown lchown fchownat truncate setxattr lsetxattr fsetxattr setxattrat removexattr "
    "lremovexattr fremovexattr "
    "removexattrat open_by_handle_at keyctl add_key request_key "
    // Large parts of the kernel that it has no use for.
    "unshare setns mount umount2 pivot_root chroot fsopen fsmount move_mount open_tree bpf "
    "perf_event_open userfaultfd io_uring_setup io_uring_enter io_uring_register kexec_load "
    "init_module finit_module";

// Landlock doesn't cover these either. Compilers and some GPUs' libraries make such calls, and need
// nothing from them, so they are told that the call has worked.
constexpr const char* kModesAndTimes =
    "chmod fchmod fchmodat fchmodat2 utime utimes utimensat futimesat";

void check(int status) {
  if (status != 0) throw Error(ErrorKind::kRuntime, describe_errno(-status));
}

}  // namespace

void restrict_syscalls(const SandboxNeeds& needs, bool allows_programs) {
  const std::unique_ptr<void, void (*)(void*)> filter(seccomp_init(SCMP_ACT_ALLOW),
                                                      seccomp_release);
  check(filter ? 0 : -ENOMEM);
  const auto refuse = [&](const char* name, std::initializer_list<scmp_arg_cmp> when = {},
                          int error = EPERM) {
    const int number = seccomp_syscall_resolve_name(name);
    if (number < 0) return;  // This architecture lacks it.
    check(seccomp_rule_add_array(filter.get(), SCMP_ACT_ERRNO(error), number, when.size(),
                                 when.begin()));
  };
  // The kernel reads only the low half of an int.
  const auto int_is = [](unsigned argument, std::uint64_t value) {
    return scmp_arg_cmp{argument, SCMP_CMP_MASKED_EQ, UINT32_MAX, value};
  };
  for (const std::string& name : split_list(kRefused)) refuse(name.c_str());
  for (const std::string& name : split_list(kModesAndTimes))
    refuse(name.c_str(), {}, allows_programs || needs.needs_kernel_folder ? 0 : EPERM);
  if (allows_programs) {
    for (const char* const name : {"setsid", "setpgid"}) refuse(name);
    for (const std::uint64_t flag : {CLONE_NEWUSER, CLONE_PARENT})
      refuse("clone", {{0, SCMP_CMP_MASKED_EQ, flag, flag}});
  } else {
    for (const char* const name : {"execve", "execveat", "fork", "vfork"}) refuse(name);
    refuse("clone", {{0, SCMP_CMP_MASKED_EQ, CLONE_THREAD, 0}});
  }
  refuse("clone3", {},
         ENOSYS);  // Its flags are out of a filter's reach. The C library then uses clone.
  for (const char* const name : {"kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"})
    refuse(name, {{0, SCMP_CMP_NE, std::uint64_t(getpid())}});
  refuse("prlimit64", {{0, SCMP_CMP_NE, 0}});
  refuse("setpriority", {{0, SCMP_CMP_NE, 0}});
  refuse("setpriority", {{1, SCMP_CMP_NE, 0}});
  // These would have the kernel signal another process, or type on the operator's terminal.
  for (const int command : {F_SETOWN, F_SETOWN_EX}) refuse("fcntl", {int_is(1, command)});
  for (const int request : {FIOSETOWN, SIOCSPGRP, TIOCSTI, TIOCLINUX})
    refuse("ioctl", {int_is(1, request)});
  if (!needs.opens_sockets) {
    for (const char* const name : {"socket", "connect", "bind"}) refuse(name);
    refuse("socketpair",
           {{1, SCMP_CMP_MASKED_EQ, 0xf, SOCK_DGRAM}});  // That kind can send anywhere.
  }
  check(seccomp_attr_set(filter.get(), SCMP_FLTATR_CTL_TSYNC, 1));
  check(seccomp_attr_set(filter.get(), SCMP_FLTATR_API_SYSRAWRC, 1));
  check(seccomp_load(filter.get()));
}

}  // namespace teletensor::server
