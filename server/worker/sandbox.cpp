#include "server/worker/sandbox.h"

#include <grp.h>
#include <linux/capability.h>
#include <spdlog/fmt/ranges.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <tuple>
#include <utility>

#include "server/worker/syscall_rules.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

// Far above what systems hand out. Each worker adds its process id.
constexpr uid_t kFirstUid = 2'000'000'000;

uid_t own_uid() { return kFirstUid + getpid(); }

bool keep_only_capabilities(std::uint32_t kept) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{{{kept, kept, 0}}};
  return syscall(SYS_capset, &header, sets.data()) == 0;
}

std::optional<std::string> obstacle_to_uid(const SandboxNeeds& needs) {
  if (needs.needs_kernel_folder) {
    return "could not reach the files of the GPU's libraries, so use --isolation auto on a Linux "
           "with Landlock";
  }
  const auto folder = needs.opens_libraries_late ? folder_that_hides_libraries() : std::nullopt;
  if (!folder) return std::nullopt;
  return concat("could not load the GPU's libraries, until you run `chmod o+x ",
                printable(folder->native()), "`");
}

}  // namespace

Isolation parse_isolation(std::string_view text) {
  const std::string typed = lowercase(text);
  if (typed == "auto" || typed == "on") return Isolation::kAuto;
  if (typed == "uid") return Isolation::kUid;
  if (typed == "off" || typed == "none") return Isolation::kOff;
  throw Error(ErrorKind::kValue, "'", printable(typed), "' is not auto, uid or off");
}

Sandbox::Sandbox(Isolation isolation, const SandboxNeeds& needs, const SandboxPaths& paths) {
  if (isolation == Isolation::kOff) {
    weaknesses_.emplace_back("it is turned off, so a link is as good as a login");
    return;
  }
  const auto attempt = [this](const char* name, std::string_view otherwise, const auto& step) {
    try {
      step();
      protections_.emplace_back(name);
    } catch (const Error& error) {
      weaknesses_.push_back(concat("no ", name, " (", error.what(), "), so ", otherwise));
    }
  };
  const auto check = [](bool succeeded) {
    if (!succeeded) throw Error(ErrorKind::kRuntime, describe_errno(errno));
  };
  const rlimit nothing{0, 0};
  setrlimit(RLIMIT_CORE, &nothing);  // A core file would hold a user's tensors.
  attempt("no-new-privileges", "nothing else can be enforced",
          [&] { check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0); });
  needs_uid_ = isolation == Isolation::kUid;
  if (!needs_uid_) {
    const std::size_t before = weaknesses_.size();
    attempt("Landlock",
            "workers can read this account's files, the server's key among them; use Linux 5.13 or "
            "later with Landlock on, or start the server as root",
            [&] { restrict_files(needs, paths); });
    needs_uid_ = weaknesses_.size() > before && geteuid() == 0;
    if (needs_uid_) weaknesses_.pop_back();
    // Landlock would have kept other workers out of its memory.
    can_read_key_ = weaknesses_.size() > before;
    if (can_read_key_) prctl(PR_SET_DUMPABLE, 0);
  }
  if (const auto obstacle = needs_uid_ ? obstacle_to_uid(needs) : std::nullopt) {
    needs_uid_ = false;
    can_read_key_ = true;
    prctl(PR_SET_DUMPABLE, 0);
    weaknesses_.push_back("no uid of its own, so workers can read the server's key; such a uid " +
                          *obstacle);
  }
  if (needs_uid_ && !paths.own_folder.empty())
    std::ignore = chown(paths.own_folder.c_str(), own_uid(), own_uid());
  const std::uint32_t kept =
      needs_uid_ && geteuid() == 0 ? (1U << CAP_SETUID) | (1U << CAP_SETGID) : 0;
  attempt("no capabilities", "a worker keeps the server's",
          [&] { check(keep_only_capabilities(kept)); });
  attempt("seccomp", "workers can start programs, signal other processes and open sockets",
          [&] { restrict_syscalls(needs, !paths.programs.empty()); });
}

void Sandbox::close() {
  if (!std::exchange(needs_uid_, false)) return;
  const uid_t uid = own_uid();
  if (setgroups(0, nullptr) != 0 || setresgid(uid, uid, uid) != 0 ||
      setresuid(uid, uid, uid) != 0) {
    can_read_key_ = true;
    weaknesses_.push_back(concat("no uid of its own (", describe_errno(errno),
                                 "), so workers can read the server's key; that needs real root"));
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // The change has cleared it.
  protections_.emplace_back("a uid of its own");
}

std::string Sandbox::protections() const {
  return protections_.empty() ? "none" : fmt::format("{}", fmt::join(protections_, ", "));
}

std::string Sandbox::weaknesses() const { return fmt::format("{}", fmt::join(weaknesses_, "; ")); }

}  // namespace teletensor::server
