#include "server/worker/backends.h"

#include "shared/backends/device_list.h"
#include "shared/backends/host/host_backend.h"

namespace teletensor::server {
namespace {

template <class Action>
void if_loadable(const std::string& name, const Action& action) {
  try {
    action(load_plugin(name));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): Backends meets the same cause
  }
}

// A broken plugin, or a PyTorch that was built for such GPUs, is meant to work on them.
bool is_libtorch_required(const std::string& kind) {
  Plugin* const libtorch = kind == "cpu" ? nullptr : find_plugin("libtorch");
  return libtorch != nullptr && libtorch->has_kernels_for(kind);
}

void add(SandboxNeeds& all, const SandboxNeeds& more) {
  for (const auto paths : {&SandboxNeeds::readable, &SandboxNeeds::listable,
                           &SandboxNeeds::writable, &SandboxNeeds::scratch_folders})
    (all.*paths).insert((all.*paths).end(), (more.*paths).begin(), (more.*paths).end());
  all.opens_sockets |= more.opens_sockets;
  all.opens_libraries_late |= more.opens_libraries_late;
  all.needs_kernel_folder |= more.needs_kernel_folder;
}

}  // namespace

SandboxNeeds load_plugins(const std::vector<DeviceName>& devices, const OpLibraries& op_libraries,
                          const std::filesystem::path& kernel_folder) {
  // Only a driver that has started knows whether it has GPUs, and that is too late. So with no
  // devices named, it gets ready for each vendor that has a driver here.
  SandboxNeeds all;
  std::vector<std::string> natives;
  for (const std::string& kind :
       devices.empty() ? gpu_kinds() : std::vector{devices.front().kind}) {
    if (kind == "cpu") break;
    if_loadable(kind, [&](Plugin& plugin) {
      const std::optional<SandboxNeeds> needs = plugin.prepare_worker(kernel_folder);
      if (!needs) return;
      add(all, *needs);
      natives.push_back(kind);
    });
  }
  if (natives.empty()) natives = {"cpu"};
  if_loadable("libtorch", [&](Plugin& plugin) { plugin.prepare_worker(kernel_folder); });
  for (const std::string& kind : natives)
    if_loadable(kind, [](Plugin& plugin) { plugin.load_libraries(); });
  if_loadable("libtorch", [&](Plugin& plugin) {
    for (const std::filesystem::path& file : plugin.find_op_libraries(op_libraries))
      all.readable.push_back(file);
  });
  return all;
}

void load_late_libraries(const std::vector<DeviceName>& devices) {
  for (const std::string& name : {std::string("libtorch"), devices.front().kind})
    if_loadable(name, [](Plugin& plugin) { plugin.load_late_libraries(); });
}

Backends::Backends(const BackendOptions& options) try : devices_(choose_devices(options.devices)) {
  const std::string& kind = devices_.front().kind;
  const auto working_plugin = [&](const std::string& name) {
    Plugin& plugin = load_plugin(name);
    plugin.make_backend({devices_, options.threads});
    return &plugin;
  };
  try {
    libtorch_ = working_plugin("libtorch");
  } catch (const Error& error) {
    if (is_libtorch_required(kind)) throw;
    why_no_libtorch_ = error.what();
  }
  try {
    native_ = working_plugin(kind);
  } catch (const Error&) {
    if (kind != "cpu") throw;
  }
} catch (const Error& error) {
  throw Error(error.kind(), error.what(),
              options.devices.empty() ? ". To serve the CPU instead, pass --devices cpu:1" : "");
}

std::unique_ptr<Backend> Backends::make(bool native, const BackendOptions& options) const {
  if (native && native_ != nullptr) return native_->make_backend(options);
  if (libtorch_ != nullptr) return libtorch_->make_backend(options);
  // The plain loops are the last resort.
  if (native) return std::make_unique<host::HostBackend>(options.devices.size());
  throw Error(
      ErrorKind::kUnsupported,
      "it has no PyTorch for its devices, so it serves only the C++ library: ", why_no_libtorch_);
}

void Backends::load_op_libraries(const OpLibraries& wanted) const {
  if (libtorch_ != nullptr) return libtorch_->load_op_libraries();
  if (wanted.listed.empty()) return;
  throw Error(ErrorKind::kUnsupported,
              "op_libraries needs PyTorch for the server's devices: ", why_no_libtorch_);
}

void Backends::use_compiler(GraphCompiler& compiler) const {
  if (libtorch_ != nullptr) libtorch_->use_compiler(compiler);
}

void Backends::run_checks(const ReportFinding& report) const {
  for (Plugin* const plugin : {libtorch_, native_}) {
    if (plugin != nullptr) plugin->run_checks(devices_.front().kind, report);
  }
  if (devices_.front().kind != "cpu") return;
  for (const std::string& kind : gpu_kinds())
    if_loadable(kind, [&](Plugin& plugin) { plugin.run_checks("cpu", report); });
}

}  // namespace teletensor::server
