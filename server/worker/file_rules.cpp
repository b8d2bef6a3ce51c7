#include "server/worker/file_rules.h"

#include <fcntl.h>
#include <link.h>
#include <linux/landlock.h>
#include <sys/syscall.h>

#include <algorithm>
#include <set>

#include "shared/base/descriptor.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

// These are newer than some systems' headers. The numbers after them are the versions that added
// them.
constexpr std::uint64_t kRefer = 1U << 13;      // 2
constexpr std::uint64_t kTruncate = 1U << 14;   // 3
constexpr std::uint32_t kAllThreads = 1U << 3;  // 8

constexpr std::uint64_t kRead = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
constexpr std::uint64_t kRun = kRead | LANDLOCK_ACCESS_FS_EXECUTE;
constexpr std::uint64_t kUse = kRead | LANDLOCK_ACCESS_FS_WRITE_FILE | kTruncate;
constexpr std::uint64_t kOwn = kUse | LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_REMOVE_FILE;

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

std::vector<fs::path> children_of(const fs::path& folder) {
  std::vector<fs::path> children;
  std::error_code ignored;
  for (fs::directory_iterator entry(folder, ignored); entry != fs::directory_iterator();
       entry.increment(ignored))
    children.push_back(entry->path());
  return children;
}

// A library loads others later, from beside itself or from another Python package.
std::set<fs::path> library_folders() {
  std::set<fs::path> folders;
  const auto note = [](dl_phdr_info* library, std::size_t, void* into) {
    const std::string_view name = library->dlpi_name;
    const std::size_t packages = name.rfind("-packages/");
    if (name.starts_with('/')) {
      static_cast<std::set<fs::path>*>(into)->emplace(name.substr(
          0, packages != std::string_view::npos ? name.find('/', packages) : name.rfind('/')));
    }
    return 0;
  };
  dl_iterate_phdr(note, &folders);
  for (const char* const variable : {"LD_LIBRARY_PATH", "TELETENSOR_PLUGIN_PATH"}) {
    const char* const value = std::getenv(variable);
    std::istringstream list(value != nullptr ? value : "");
    for (std::string folder; std::getline(list, folder, ':');) {
      if (folder.starts_with('/')) folders.emplace(folder);
    }
  }
  return folders;
}

class Rules {
 public:
  Rules(long version, const std::vector<fs::path>& secrets)
      : handled_((kRefer - 1) | (version >= 2 ? kRefer : 0) | (version >= 3 ? kTruncate : 0)),
        set_(int(syscall(SYS_landlock_create_ruleset, &handled_, sizeof handled_, 0))) {
    if (!set_) throw Error(ErrorKind::kRuntime, describe_errno(errno));
    std::error_code ignored;
    for (const fs::path& secret : secrets)
      secrets_.push_back(fs::weakly_canonical(secret, ignored));
  }

  // Landlock can only allow, so a folder with a secret in it is allowed piece by piece.
  void allow(const fs::path& given, std::uint64_t access) const {
    std::error_code missing;
    const fs::path path = fs::canonical(given, missing);
    if (missing || std::ranges::any_of(
                       secrets_, [&](const fs::path& secret) { return is_within(path, secret); }))
      return;
    if (std::ranges::any_of(secrets_,
                            [&](const fs::path& secret) { return is_within(secret, path); })) {
      for (const fs::path& child : children_of(path)) {
        if (!fs::is_symlink(child, missing)) allow(child, access);
      }
      return;
    }
    if (!fs::is_directory(path, missing)) access &= (kUse | kRun) & ~LANDLOCK_ACCESS_FS_READ_DIR;
    allow_tree(path, access);
  }

  // Returns the descriptor that it has named the path by.
  Descriptor allow_tree(const fs::path& path, std::uint64_t access) const {
    Descriptor opened(open(path.c_str(), O_PATH | O_CLOEXEC));
    const landlock_path_beneath_attr rule{access & handled_, opened.get()};
    syscall(SYS_landlock_add_rule, set_.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
    return opened;
  }

  void enforce(std::uint32_t flags) const {
    if (syscall(SYS_landlock_restrict_self, set_.get(), flags) != 0)
      throw Error(ErrorKind::kRuntime, describe_errno(errno));
  }

 private:
  std::uint64_t handled_;  // The first field of landlock_ruleset_attr, which may be given alone.
  Descriptor set_;
  std::vector<fs::path> secrets_;
};

}  // namespace

std::optional<fs::path> folder_that_hides_libraries() {
  std::error_code missing;
  for (const fs::path& folder : library_folders()) {
    for (fs::path path = fs::canonical(folder, missing); path.has_relative_path();
         path = path.parent_path()) {
      if ((fs::status(path, missing).permissions() & fs::perms::others_exec) == fs::perms::none)
        return path;
    }
  }
  return std::nullopt;
}

void restrict_files(const SandboxNeeds& needs, const SandboxPaths& paths) {
  const long version =
      syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION);
  if (version < 0) throw Error(ErrorKind::kRuntime, describe_errno(errno));
  const bool threaded = children_of("/proc/self/task").size() > 1;
  if (threaded && version < 8)
    throw Error(ErrorKind::kRuntime, "a library has started threads too early");
  const Rules rules(version, paths.secrets);
  for (const char* const path : {"/usr", "/lib", "/lib64", "/proc", "/sys", "/etc/ld.so.cache",
                                 "/etc/localtime", "/dev/urandom"})
    rules.allow(path, kRead);
  for (const fs::path& folder : library_folders()) rules.allow(folder, kRead);
  rules.allow("/dev/null", kUse);
  for (const fs::path& path : needs.readable) rules.allow(path, kRead);
  for (const fs::path& folder : needs.listable) rules.allow(folder, LANDLOCK_ACCESS_FS_READ_DIR);
  for (const fs::path& path : needs.writable) {
    // A rule belongs to an inode, and procfs makes a new one whenever the old one has left the
    // kernel's cache. An open descriptor keeps it there.
    static std::vector<Descriptor> pinned;
    is_within(path, "/proc") ? pinned.push_back(rules.allow_tree(path, kUse))
                             : rules.allow(path, kUse);
  }
  for (const fs::path& folder : needs.scratch_folders) rules.allow(folder, kOwn);
  if (!paths.programs.empty()) {
    for (const char* const path : {"/usr", "/bin", "/lib", "/lib64"}) rules.allow(path, kRun);
    for (const fs::path& folder : paths.programs) rules.allow(folder, kRun);
  }
  if (!paths.own_folder.empty()) {
    rules.allow_tree(paths.own_folder, kOwn | LANDLOCK_ACCESS_FS_MAKE_DIR |
                                           LANDLOCK_ACCESS_FS_REMOVE_DIR |
                                           (paths.programs.empty() ? 0 : kRefer));
  }
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  if (const char* const reports = std::getenv("TELETENSOR_SANITIZER_REPORTS"))
    rules.allow(reports, kOwn);
#endif
  rules.enforce(threaded ? kAllThreads : 0);
}

}  // namespace teletensor::server
