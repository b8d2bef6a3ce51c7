#include "shared/backends/plugin.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

namespace teletensor {
namespace {

std::string file_name(std::string_view name) { return concat("libteletensor-", name, ".so"); }

// With no folder, a file is found through the run path of what this is linked into.
std::string path_of(std::string_view name) {
  const char* const variable = std::getenv("TELETENSOR_PLUGIN_PATH");
  std::istringstream folders(variable != nullptr ? variable : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string path = concat(folder, "/", file_name(name));
    if (!folder.empty() && access(path.c_str(), F_OK) == 0) return path;
  }
  return file_name(name);
}

Error cannot_load(std::string_view name, std::string_view why) {
  return Error(ErrorKind::kUnsupported, "can't load the ", name, " backend: ", printable(why),
               "; install a build of teletensor that has it, or use another device");
}

// The libraries of PyTorch's GPU code are named for their vendor.
Error missing_library(std::string_view name, const std::string& library) {
  for (const auto& [word, platform] : {std::pair("cuda", "CUDA"), {"hip", "ROCm"}}) {
    if (library != concat("libtorch_", word, ".so") && library != concat("libc10_", word, ".so"))
      continue;
    return Error(ErrorKind::kUnsupported, "this teletensor was built against a PyTorch for ",
                 platform, ", and the one here has no ", library,
                 ", so it is for other GPUs or for none; build teletensor against this PyTorch, "
                 "or install one for ",
                 platform);
  }
  return Error(ErrorKind::kUnsupported, "the ", name, " backend needs the library ",
               printable(library),
               ", which is missing; install it, or add its folder to LD_LIBRARY_PATH");
}

}  // namespace

bool is_in_plugin_path(std::string_view name) { return path_of(name) != file_name(name); }

Plugin* find_plugin(std::string_view name) {
  const std::string path = path_of(name);
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string why = dlerror();
    const std::size_t missing = why.find(": cannot open shared object file");
    if (missing == std::string::npos) throw cannot_load(name, why);
    if (why.starts_with(path)) return nullptr;
    throw missing_library(name, why.substr(0, missing));
  }
  auto* const entry =
      reinterpret_cast<Plugin* (*)(std::uint32_t)>(dlsym(library, "teletensor_plugin"));
  if (Plugin* const plugin = entry != nullptr ? entry(kPluginVersion) : nullptr) return plugin;
  throw Error(ErrorKind::kVersion, printable(path), " is not a plugin of version ", kPluginVersion,
              "; build it again with the headers of teletensor " TELETENSOR_VERSION);
}

Plugin& load_plugin(std::string_view name) {
  if (Plugin* const plugin = find_plugin(name)) return *plugin;
  throw cannot_load(name, "there is no " + file_name(name));
}

}  // namespace teletensor
