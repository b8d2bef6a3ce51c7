// compile-probe FOLDER: enters a worker's sandbox with AMD's libraries, and compiles a kernel as
// HIP, rocFFT and MIOpen do.

#include <hip/hiprtc.h>

#include <iostream>

#include "server/worker/backends.h"
#include "server/worker/sandbox.h"

namespace tt = teletensor;

int main(int argc, char** argv) try {
  const std::filesystem::path folder = std::vector<std::string>(argv, argv + argc).at(1);
  const tt::SandboxNeeds needs = tt::server::load_plugins({{"rocm"}}, {}, folder);
  const tt::server::Sandbox sandbox(tt::server::Isolation::kAuto, needs, {{}, folder});
  std::cout << sandbox.protections() << '\n';
  const std::filesystem::path locks = std::filesystem::temp_directory_path() / "locks";
  create_directory(locks);
  permissions(locks, std::filesystem::perms::all);
  hiprtcProgram program = nullptr;
  const char* target = "--offload-arch=gfx90a";
  if (hiprtcCreateProgram(&program, "__global__ void nothing() {}", "nothing.hip", 0, nullptr,
                          nullptr) != HIPRTC_SUCCESS)
    return 1;
  std::cout << hiprtcGetErrorString(hiprtcCompileProgram(program, 1, &target)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
