// Some switches of torch.backends decide which kernel runs and how it rounds. The client's go with
// each signature, so an op runs as it would have on the client's own GPU.
#pragma once

#include <ATen/Context.h>

namespace teletensor::libtorch {

// Numbered as in the schema. With none, every kernel is allowed, but TF32 is not.
enum Setting : std::uint16_t {
  kDeterministic = 1,
  kOnlyWarn = 2,
  kNoFlashAttention = 4,
  kNoEfficientAttention = 8,
  kNoCudnnAttention = 16,
  kNoMathAttention = 32,
  kTf32Matmul = 64,
  kTf32Convolution = 128,
  kNoCudnn = 256,
  kCudnnDeterministic = 512,
  kCudnnBenchmark = 1024,
  kExactF16Sums = 2048,
  kExactBF16Sums = 4096,
};

// Those that only a GPU heeds are slower to read, and left out for a CPU.
inline std::uint32_t current_settings(bool for_gpu) {
  const at::Context& context = at::globalContext();
  std::uint32_t settings = 0;
  const auto note = [&](Setting setting, bool is_on) {
    settings |= is_on ? unsigned(setting) : 0U;
  };
  note(kDeterministic, context.deterministicAlgorithms());
  note(kOnlyWarn, settings != 0 && context.deterministicAlgorithmsWarnOnly());
  const std::array attention = {context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(),
                                context.userEnabledCuDNNSDP(), context.userEnabledMathSDP()};
  // A program that allows only the device's own attention leaves the choice to the server.
  for (std::size_t i = 0; i < attention.size() && attention != decltype(attention){}; ++i)
    note(Setting(kNoFlashAttention << i), !attention[i]);
  if (!for_gpu) return settings;
  const auto allows_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  constexpr auto kReduced = at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
  note(kTf32Matmul, allows_tf32(at::Float32Op::MATMUL));
  note(kTf32Convolution, allows_tf32(at::Float32Op::CONV));
  note(kNoCudnn, !context.userEnabledCuDNN());
  note(kCudnnDeterministic, context.deterministicCuDNN());
  note(kCudnnBenchmark, context.benchmarkCuDNN());
  note(kExactF16Sums, context.allowFP16ReductionCuBLAS() != kReduced);
  note(kExactBF16Sums, context.allowBF16ReductionCuBLAS() != kReduced);
  return settings;
}

// For the whole process. It ignores settings that it doesn't know.
inline void apply_settings(std::uint32_t settings) {
  at::Context& context = at::globalContext();
  const auto has = [settings](Setting setting) { return (settings & setting) != 0; };
  context.setDeterministicAlgorithms(has(kDeterministic), has(kOnlyWarn));
  context.setSDPUseFlash(!has(kNoFlashAttention));
  context.setSDPUseMemEfficient(!has(kNoEfficientAttention));
  context.setSDPUseCuDNN(!has(kNoCudnnAttention));
  context.setSDPUseMath(!has(kNoMathAttention));
  context.setAllowTF32CuBLAS(has(kTf32Matmul));
  context.setAllowTF32CuDNN(has(kTf32Convolution));
  context.setUserEnabledCuDNN(!has(kNoCudnn));
  context.setDeterministicCuDNN(has(kCudnnDeterministic));
  context.setBenchmarkCuDNN(has(kCudnnBenchmark));
  context.setAllowFP16ReductionCuBLAS(!has(kExactF16Sums));
  context.setAllowBF16ReductionCuBLAS(!has(kExactBF16Sums));
}

}  // namespace teletensor::libtorch
