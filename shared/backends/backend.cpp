#include "shared/backends/backend.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "shared/base/error.h"

namespace teletensor {

void* plugin_symbol(std::string_view name, const char* symbol) {
  const std::string plain = concat("libteletensor-", name, ".so");
  // With no folder, it is found through the run path of what this is linked into.
  std::string file = plain;
  if (const char* const folder = std::getenv("TELETENSOR_PLUGIN_PATH"); folder && *folder != 0) {
    const std::string path = concat(folder, "/", plain);
    if (access(path.c_str(), F_OK) == 0) file = path;
  }
  void* const library = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (void* const found = library != nullptr ? dlsym(library, symbol) : nullptr) return found;
  const std::string why = dlerror();
  const std::size_t missing = why.find(": cannot open shared object file");
  if (missing != std::string::npos && !why.starts_with(file)) {
    throw Error(ErrorKind::kUnsupported, "the ", name, " backend needs the library ",
                printable(why.substr(0, missing)),
                ", which is missing; install it, or add its folder to LD_LIBRARY_PATH");
  }
  throw Error(ErrorKind::kUnsupported, "can't load the ", name, " backend: ", printable(why),
              "; install a build of teletensor that has it, or use another device");
}

std::unique_ptr<Backend> load_backend(std::string_view name, const BackendOptions& options) {
  void* const entry = plugin_symbol(name, "teletensor_make_backend");
  return std::unique_ptr<Backend>(reinterpret_cast<MakeBackend*>(entry)(options));
}

std::vector<DeviceName> parse_devices(std::string_view text) {
  constexpr std::uint64_t kMaxDevices = 64;
  std::string typed = lowercase(text);
  std::erase(typed, ' ');
  const auto refuse = [&](std::string_view why) {
    return Error(ErrorKind::kValue, "the device list '", printable(text), "' ", why,
                 "; write cpu:N for N CPU devices, or cuda:0,1 for those GPUs");
  };
  if (typed == "auto") return {};
  if (typed == "cuda:all") return {{"cuda", kEveryGpu}};
  if (typed == "cpu") typed = "cpu:1";
  if (typed == "cuda") typed = "cuda:0";

  std::vector<DeviceName> devices;
  if (typed.starts_with("cpu:")) {
    const std::uint64_t count = parse_number(typed.substr(4)).value_or(0);
    if (count < 1 || count > kMaxDevices) throw refuse("needs a count from 1 to 64");
    for (std::uint32_t index = 0; index < count; ++index) devices.push_back({"cpu", index});
    return devices;
  }
  if (!typed.starts_with("cuda:")) throw refuse("names no known kind of device");
  std::istringstream items(typed + ",");
  for (std::string item; std::getline(items, item, ',');) {
    if (item.starts_with("cuda:")) item.erase(0, 5);
    const std::uint64_t index = parse_number(item).value_or(kMaxDevices);
    if (index >= kMaxDevices) throw refuse("needs GPU numbers from 0 to 63");
    if (std::ranges::find(devices, index, &DeviceName::index) != devices.end()) {
      throw refuse("names a GPU twice");
    }
    devices.push_back({"cuda", static_cast<std::uint32_t>(index)});
  }
  return devices;
}

}  // namespace teletensor
