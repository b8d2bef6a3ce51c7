#include "shared/backends/libtorch/gpu_libraries.h"

#include <ATen/DynamicLibrary.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky.h>
#include <ATen/ops/ones.h>
#include <dlfcn.h>

#include <filesystem>
#include <set>

#include "shared/backends/libtorch/gpu_backend.h"

namespace teletensor::libtorch {
namespace {

constexpr const char* kDriver = "libcuda.so.1";
constexpr const char* kCompilerStub = "libcaffe2_nvrtc.so";  // For hipRTC too.
constexpr const char* kRemedy =
    "reinstall PyTorch with all of its dependencies, or add the library's folder to "
    "LD_LIBRARY_PATH";

// PyTorch's own loader searches the folders that its build names. The library stays loaded.
void* load(const std::string& name, const char* symbol = nullptr) try {
  at::DynamicLibrary library(name.c_str(), nullptr, /*leak_handle=*/true);
  return symbol != nullptr ? library.sym(symbol) : nullptr;
} catch (const c10::Error& error) {
  throw Error(ErrorKind::kUnsupported, "PyTorch can't load ", name, ": ",
              printable(error.what_without_backtrace()), "; ", kRemedy);
}

std::string compiler_name() {
  return concat("libnvrtc.so.", at::detail::getCUDAHooks().versionCUDART() / 1000);
}

template <class... Arguments>
int call_compiler(const char* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(load(compiler_name(), function))(arguments...);
}

std::string builtins_name() {
  int major = 0;
  int minor = 0;
  call_compiler("nvrtcVersion", &major, &minor);
  return concat("libnvrtc-builtins.so.", major, ".", minor);
}

void compile_kernel() {
  void* program = nullptr;
  int status = call_compiler("nvrtcCreateProgram", &program, "__global__ void nothing() {}",
                             "nothing.cu", 0, nullptr, nullptr);
  if (status == 0) status = call_compiler("nvrtcCompileProgram", program, 0, nullptr);
  call_compiler("nvrtcDestroyProgram", &program);
  if (status == 0) return;
  throw Error(ErrorKind::kUnsupported, "NVRTC can't compile a kernel (error ", status, "); ",
              kRemedy);
}

// cuDNN ends the process if it can't load one of its parts, so they are loaded here first.
std::set<std::string> parts_of_cudnn() {
  const long version = at::detail::getCUDAHooks().versionCuDNN();
  const std::string ending = concat(".so.", version / 10000);
  std::set<std::string> names;
  for (const char* const part : {"graph", "ops", "cnn", "adv", "heuristic", "engines_precompiled",
                                 "engines_runtime_compiled"})
    names.insert(concat("libcudnn_", part, ending));
  // Later releases have more.
  Dl_info found{};
  if (dladdr(load("libcudnn" + ending, "cudnnGetVersion"), &found) == 0) return names;
  const std::filesystem::path folder = std::filesystem::path(found.dli_fname).parent_path();
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    const std::string name = file.path().filename();
    if (name.starts_with("libcudnn_engines_") && name.ends_with(ending)) names.insert(name);
  }
  return names;
}

}  // namespace

void load_runtime_compiler() { load(kGpuKind == "rocm" ? kCompilerStub : builtins_name()); }

std::string load_gpu_libraries() {
  // All else is linked to libtorch_hip.
  if (kGpuKind == "rocm") {
    load_runtime_compiler();
    return kCompilerStub;
  }
  std::set<std::string> names = parts_of_cudnn();
  names.insert({compiler_name(), builtins_name(), "libtorch_cuda_linalg.so"});
  names.insert(kCompilerStub);
  // Some are linked to the driver, which a machine without GPUs lacks.
  const bool has_driver = dlopen(kDriver, RTLD_LAZY | RTLD_LOCAL) != nullptr;
  std::string list;
  for (const std::string& name : names) {
    try {
      load(name);
    } catch (const Error& error) {
      if (has_driver || std::string_view(error.what()).find(kDriver) == std::string_view::npos)
        throw;
      continue;
    }
    list += (list.empty() ? "" : ", ") + name;
  }
  compile_kernel();
  return list;
}

void try_gpu_libraries(c10::Device device) {
  const at::Tensor image = at::ones({1, 2, 4, 4}, at::device(device));
  const at::Tensor kernel = at::ones({1, 2, 3, 3}, at::device(device));
  const bool are_right = at::conv2d(image, kernel).sum().item<float>() == 4 * 18 &&  // cuDNN
                         image.lgamma().abs().max().item<float>() < 1e-3 &&          // NVRTC
                         at::linalg_cholesky(at::eye(2, at::device(device)).mul(4))  // cuSOLVER
                                 .sum()
                                 .item<float>() == 4;
  TORCH_CHECK(are_right, "an op of the GPU's libraries came out wrong; don't use this device");
}

}  // namespace teletensor::libtorch
