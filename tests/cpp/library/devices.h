// The devices that tests run on. The Remote ones share a server, which starts on first use.
#pragma once

#include <gtest/gtest.h>

#include "teletensor/teletensor.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {

bool on_gpus();

// It has two devices, unless the GPU check names others.
const LocalServer& shared_server();

// "cuda" or "rocm", for a device's or a layout's name that has one of those in it.
std::string kind_in(std::string_view name);
// None if this build has no code for them.
unsigned gpu_count(const std::string& kind);
bool gpus_are_simulated(const std::string& kind);
// It has every GPU of that kind.
const LocalServer& gpu_server(const std::string& kind);

unsigned wgpu_count();
// It has every adapter.
const LocalServer& wgpu_server();

// Some of WebGPU's adapters don't.
bool computes_in_f64(const Device& device);

// Whether a device or a layout of that name needs a GPU that is not there.
bool lacks_gpu(std::string_view name);

#define TT_SKIP_WITHOUT_GPU(name) \
  if (lacks_gpu(name)) GTEST_SKIP() << "there is no GPU"

// "Host", "Cpu" or "Remote"; or "Cuda", "Rocm", "Wgpu" or "LibTorch", with or without "Remote"
// before it. Host stands in for a GPU that is not there, until the test is skipped.
Device device_named(const std::string& name);
const std::vector<std::string>& device_names();

class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    TT_SKIP_WITHOUT_GPU(GetParam());
    manual_seed(0);
  }
  // No test may leave a failure for the next one.
  void TearDown() override { device.synchronize(); }

  Tensor floats(const std::vector<float>& values, const Shape& shape) const {
    return Tensor::from(values, shape, device);
  }
  Tensor floats(const std::vector<float>& values) const { return Tensor::from(values, device); }
  Tensor integers(const std::vector<std::int64_t>& values) const {
    return Tensor::from(values, device);
  }

  Device device = device_named(GetParam());
};

#define TT_ON_EACH_DEVICE(Suite)                                                 \
  class Suite : public OnEachDevice {}; /* NOLINT(bugprone-macro-parentheses) */ \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(device_names()),         \
                           [](const auto& test) { return test.param; })

using Floats = std::vector<float>;

inline Floats values_of(const Tensor& tensor) { return tensor.to_vector<float>(); }

// A folder that goes with the object.
struct Scratch {
  Scratch();
  ~Scratch() { std::filesystem::remove_all(path); }

  std::filesystem::path write(const std::string& name, std::string_view bytes) const;

  std::filesystem::path path;
};

std::string contents_of(const std::filesystem::path& path);

}  // namespace teletensor::testing
