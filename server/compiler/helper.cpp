#include "server/compiler/helper.h"

#include <sys/resource.h>

#include <fstream>

#include "server/compiler/helper_files.h"
#include "server/worker/host_memory.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPackage = "compilation";
constexpr std::size_t kMaxProcesses = 64;
constexpr rlim_t kMaxFileBytes = rlim_t{1} << 30;
constexpr int kNiceness = 5;  // Sessions' ops go first.

void set_limit(int resource, rlim_t most) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = limit.rlim_max = std::min(most, limit.rlim_max);
  setrlimit(resource, &limit);
}

}  // namespace

// A wheel has the program at PREFIX/lib/python3.X/site-packages/teletensor/bin/teletensor.
std::string find_python(const CompilerSettings& settings) {
  if (!settings.python.empty())
    return settings.python.has_parent_path() ? fs::absolute(settings.python) : settings.python;
  std::error_code ignored;
  fs::path library = fs::read_symlink("/proc/self/exe", ignored);
  for (int up = 0; up < 4; ++up) library = library.parent_path();
  const fs::path beside = library.parent_path().parent_path() / "bin" / library.filename();
  if (library.filename().native().starts_with("python") && fs::exists(beside, ignored))
    return beside;
  return fs::exists(built_with_python(), ignored) ? std::string(built_with_python()) : "python3";
}

void require_enabled(const CompilerSettings& settings) {
  if (!settings.enabled)
    throw Error(ErrorKind::kUnsupported, "its operator has set `compiler` to off");
}

Helper::Folder::Folder()
    : TemporaryFolder(fs::temp_directory_path(), "compiler", "set TMPDIR there") {
  // A helper with a uid of its own must read them too. If any is missing, it says so.
  std::error_code ignored;
  fs::create_directory(path() / kPackage, ignored);
  fs::permissions(path() / kPackage, fs::perms(0755), ignored);
  for (const auto& [file, text] : helper_files()) {
    std::ofstream(path() / kPackage / file) << text;
    fs::permissions(path() / kPackage / file, fs::perms(0644), ignored);
  }
}

Helper::Helper(const HelperOptions& options, std::function<void()> heed)
    : options_(options), heed_(std::move(heed)), process_(start()) {}

// Only Python knows which folders it needs. It is asked before any client has had a say.
ProcessGroup Helper::start() const {
  const std::string python = find_python(options_.settings);
  ProcessGroup probe({python, "-B", "-m", kPackage, "toolchain"}, [this] { enter_folder(); });
  const Message toolchain = await(probe);
  if (toolchain.size() < 2) throw Error(ErrorKind::kRuntime, toolchain.at(0));
  return {{python, "-B", "-m", kPackage, "serve"}, [&] {
            enter_folder();
            confine(toolchain);
          }};
}

void Helper::enter_folder() const { fs::current_path(folder_.path()); }

void Helper::confine(const Message& toolchain) const {
  volunteer_for_oom_killer();
  setpriority(PRIO_PROCESS, 0, kNiceness);
  set_limit(RLIMIT_FSIZE, kMaxFileBytes);
  // The sum is watched as well, but one process can grow quickly. Some of this is never touched.
  set_limit(RLIMIT_DATA, 2 * options_.settings.memory_bytes);
  // Inductor times its kernels on the GPU.
  const std::optional<SandboxNeeds> needs =
      options_.kind == "cpu" ? std::nullopt
                             : load_plugin(options_.kind).prepare_worker(folder_.path());
  Sandbox(options_.isolation, needs.value_or(SandboxNeeds()),
          {options_.secrets, folder_.path(), {toolchain.begin(), toolchain.end()}})
      .close();
}

Message Helper::ask(const Message& request) {
  // It speaks first, since it may have failed to start.
  if (!std::exchange(has_greeted_, true)) {
    if (const Message greeting = await(process_); !greeting.empty())
      throw Error(ErrorKind::kRuntime, greeting[0]);
  }
  process_.stream().post(request);
  return await(process_);
}

Message Helper::await(ProcessGroup& process) const {
  const auto deadline = std::chrono::steady_clock::now() + options_.settings.time;
  try {
    while (std::chrono::steady_clock::now() < deadline) {
      if (std::optional<Message> answer = process.stream().exchange(kWatchInterval))
        return *std::move(answer);
      if (const std::optional<std::string> excess = excess_of(process))
        throw Error(ErrorKind::kRuntime, *excess);
      heed_();
    }
  } catch (const MessageStream::Closed&) {
    throw Error(ErrorKind::kRuntime, "its compiler crashed (", process.end(),
                "); see whether `teletensor doctor` there finds a cause");
  }
  throw Error(ErrorKind::kRuntime, "compiling took over ", format_duration(options_.settings.time),
              "; ask for a longer `compile_time`");
}

std::optional<std::string> Helper::excess_of(const ProcessGroup& process) const {
  const ProcessGroup::Use use = process.use();
  if (use.memory_bytes > options_.settings.memory_bytes) {
    return concat("compiling took over ", format_bytes(options_.settings.memory_bytes),
                  " of memory; ask for a larger `compile_memory`");
  }
  if (use.processes > kMaxProcesses)
    return concat("its compiler started over ", kMaxProcesses, " processes");
  return std::nullopt;
}

}  // namespace teletensor::server
