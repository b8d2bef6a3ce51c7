// A plugin is a shared library, libteletensor-NAME.so, that brings a backend. It also tells the
// server all that is particular to its devices: how to find them, what the sandbox must allow for
// them, and what `teletensor doctor` should check. So the server knows no vendor, and can serve a
// plugin that was built without it.
//
// To write one, derive from Plugin and name the class in TELETENSOR_PLUGIN. Only `make_backend` is
// required; the defaults describe one device that needs no driver. Failures are thrown as Error,
// with the remedy. Any thread may call a plugin.
#pragma once

#include <filesystem>
#include <map>

#include "shared/backends/backend.h"
#include "shared/base/error.h"
#include "shared/base/findings.h"

namespace teletensor {

class Gpu;
class GraphCompiler;

// Raise this with any change to Plugin, to Backend, or to a type that they pass.
inline constexpr std::uint32_t kPluginVersion = 4;

struct DeviceInfo {
  std::string description;         // For `doctor`, such as the model's name.
  std::uint64_t memory_bytes = 0;  // 0 for a device that computes in the host's memory.
  int architecture = 0;            // As PyTorch's device properties give it: 86 for 8.6.
};

// What is known of a device, by the names of torch.cuda's functions and of its device properties,
// and in their units. `device_memory_total` goes with `device_memory_used`, and `sm_clock` is what
// the function `clock_rate` gives.
using Figures = std::map<std::string, std::int64_t, std::less<>>;

// The compiled libraries of PyTorch ops that an operator has listed.
struct OpLibraries {
  bool has_defaults = true;         // Those that are loaded wherever they are installed.
  std::vector<std::string> listed;  // Each is a Python package's name, or an absolute path.
};

// What a worker must be allowed beyond the folders of the libraries that it has loaded.
struct SandboxNeeds {
  std::vector<std::filesystem::path> readable;
  std::vector<std::filesystem::path> listable;         // It may see the names in these folders.
  std::vector<std::filesystem::path> writable;         // Such as device files.
  std::vector<std::filesystem::path> scratch_folders;  // It may create and remove files in these.
  bool opens_sockets = false;
  bool opens_libraries_late = false;  // Others than those that `load_late_libraries` can load.
  // Its libraries can't do without files in the folder for kernels, and set the modes of those.
  bool needs_kernel_folder = false;
};

using ReportFinding =
    std::function<void(Finding, const std::string& subject, const std::string& text)>;

class Plugin {
 public:
  virtual ~Plugin() = default;

  virtual std::unique_ptr<Backend> make_backend(const BackendOptions& options) = 0;

  // Its devices.

  // It is 0 if the machine has no driver for them. A driver that doesn't work is an error.
  virtual std::uint32_t count_devices() { return 1; }
  // Throws unless the machine has that device.
  virtual DeviceInfo describe_device(std::uint32_t index) {
    if (index < count_devices()) return {"ready"};
    throw Error(ErrorKind::kUnsupported, "there is no device ", index, ": its backend finds ",
                count_devices(), "; name a lower number");
  }
  virtual std::string describe_driver() { return "they need no driver"; }
  // What no program is using of a device's memory, if the driver tells.
  virtual std::optional<std::uint64_t> free_memory_bytes(std::uint32_t /*index*/) {
    return std::nullopt;
  }
  // It must start no work on the device, and leaves out what the driver doesn't tell.
  virtual Figures measure_device(std::uint32_t /*index*/) { return {}; }

  // A worker calls these three as it starts, in this order, while it has one thread.

  // It may set variables of the environment, but must start no thread. Kernels that are compiled at
  // run time may be kept in the folder, unless that is empty. It returns nothing if the machine has
  // no driver for the devices.
  virtual std::optional<SandboxNeeds> prepare_worker(
      const std::filesystem::path& /*kernel_folder*/) {
    return SandboxNeeds{};
  }
  // Comes after LibTorch is loaded, so that both get the libraries that PyTorch was built for. It
  // must start no thread either.
  virtual void load_libraries() {}
  // Comes just before the worker gives up its uid, and with that perhaps the way to its libraries.
  virtual void load_late_libraries() {}

  // These two are LibTorch's. The first comes before the sandbox, and gives the files that the
  // second will load inside it.
  virtual std::vector<std::filesystem::path> find_op_libraries(const OpLibraries& /*wanted*/) {
    return {};
  }
  virtual void load_op_libraries() {}

  // Comes before a worker's session. The compiler lasts for as long as the process.
  virtual void use_compiler(GraphCompiler& /*compiler*/) {}

  // What `doctor` checks for devices of that kind, apart from running an op on each. The plugins of
  // GPUs are asked about "cpu" too.
  virtual void run_checks(const std::string& /*kind*/, const ReportFinding& /*report*/) {}

  // Between LibTorch and the plugins of GPUs.

  // LibTorch says whether its PyTorch was built for devices of that kind.
  virtual bool has_kernels_for(const std::string& /*kind*/) { return false; }
  // A GPU's plugin does the copies, waits and collectives for LibTorch. The first throws unless it
  // can on that GPU. The second makes a context there, and gives the GPU with its default stream.
  virtual void check_gpu(std::uint32_t /*index*/) { throw no_gpus(); }
  virtual Gpu& open_gpu(std::uint32_t /*index*/) { throw no_gpus(); }

 private:
  static Error no_gpus() { return Error(ErrorKind::kUnsupported, "this backend has no GPUs"); }
};

// These load a plugin for the life of the process. They look in the folders that
// $TELETENSOR_PLUGIN_PATH lists, with colons between them, and then beside the program. The first
// gives null if there is no such file.
Plugin* find_plugin(std::string_view name);
Plugin& load_plugin(std::string_view name);

// Whether $TELETENSOR_PLUGIN_PATH has a file for it. This loads nothing.
bool is_in_plugin_path(std::string_view name);

}  // namespace teletensor

// The plugin is never destroyed, since a tensor may outlive any static object.
#define TELETENSOR_PLUGIN(Type)                                                    \
  extern "C" [[gnu::visibility("default")]] teletensor::Plugin* teletensor_plugin( \
      std::uint32_t version) {                                                     \
    if (version != teletensor::kPluginVersion) return nullptr;                     \
    static teletensor::Plugin* const kPlugin = new (Type)();                       \
    return kPlugin;                                                                \
  }
