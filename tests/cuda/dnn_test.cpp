// The real cuDNN plans the backend's graphs for GPUs that are only described to it.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include "shared/backends/cuda/libraries/dnn_graph.h"

namespace teletensor::gpu {
namespace {

struct Model {
  const char* name;
  int architecture;
  int multiprocessors;
  int shared_bytes;
};

class DnnPlans : public ::testing::TestWithParam<Model> {
 protected:
  void SetUp() override {
    // It compiles no kernel without some libcuda.
    if (!dlopen("libcuda.so.1", RTLD_LAZY) && !dlopen(TELETENSOR_DRIVER_STUB, RTLD_LAZY))
      GTEST_SKIP() << "there is neither a driver nor the toolkit's stub of one";
    // As in a worker, NVRTC stays loaded. It leaks each time that cuDNN unloads it.
    dlopen(concat("libnvrtc.so.", CUDART_VERSION / 1000).c_str(), RTLD_LAZY);
    const Model& gpu = GetParam();
    const std::string json = concat(
        R"({"deviceName":")", gpu.name, R"(","deviceVer":)", 10 * gpu.architecture,
        R"(,"multiProcessorCount":)", gpu.multiprocessors, R"(,"maxSharedMemoryPerBlockOptin":)",
        gpu.shared_bytes, R"(,"driverVer":)", CUDART_VERSION,
        R"(,"warpSize":32,"maxSharedMemoryPerBlock":49152,"reservedSharedMemoryPerBlock":1024,)"
        R"("maxRegistersPerSM":65536,"maxCtasPerSM":32,"maxThreadsPerBlock":1024,)"
        R"("maxThreadsPerSM":2048,"regsPerBlock":65536,"totalGlobalMem":40000000000,)"
        R"("smClockRateKHz":1400000,"memClockRateKHz":1200000,"l2CacheSize":41943040,)"
        R"("maxBlockSize":[1024,1024,64],"maxGridSize":[2147483647,65535,65535],)"
        R"("supportCoopLaunch":1,"pciDeviceId":0,"isTccDriver":0,"cudaDeviceId":0})");
    description_.set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                     std::ssize(json) + 1, json.c_str());
    ASSERT_TRUE(description_.finalize());
  }

  // With the stub, an engine that compiles its kernel gets as far as loading it.
  bool plans(DnnGraph graph, DType dtype) const try {
    return graph.plan({.description = &description_}, dtype != DType::kF32, Index{128} << 20);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("LoadData returned error") == std::string_view::npos)
      throw;
    return true;
  }

 private:
  DnnDescriptor description_{CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR};
};

INSTANTIATE_TEST_SUITE_P(, DnnPlans,
                         ::testing::Values(Model{"A100", 80, 108, 166912},
                                           Model{"H100", 90, 132, 232448}),
                         [](const auto& test) { return test.param.name; });

TEST_P(DnnPlans, Attention) {
  const DnnLayout heads_inside{{2, 12, 1000, 64}, {768000, 64, 768, 1}};
  const DnnLayout contiguous{heads_inside.sizes, contiguous_strides(heads_inside.sizes)};
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const bool causal : {false, true}) {
      EXPECT_TRUE(plans(
          attention_graph({heads_inside, heads_inside, contiguous, contiguous}, dtype, causal),
          dtype))
          << dtype << (causal ? ", causal" : "");
    }
  }
}

TEST_P(DnnPlans, Convolution) {
  for (const int spatial : {1, 2, 3}) {
    ops::Convolution geometry{.x = {4, 32}, .w = {64, 16}, .y = {4, 64}};
    for (int axis = 3 - spatial; axis < 3; ++axis) {
      geometry.windows.axes[axis] = {.stride = 2, .padding = 1};
      geometry.x.push_back(16);
      geometry.w.push_back(3);
      geometry.y.push_back(8);
    }
    for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
      for (const int unknown : {0, 1, 2}) {
        EXPECT_TRUE(plans(
            convolution_graph(DnnGraph::Unknown(unknown), DnnConvolution(geometry), dtype), dtype))
            << dtype << ", " << spatial << " axes, unknown " << unknown;
      }
    }
  }
}

}  // namespace
}  // namespace teletensor::gpu
