// The Fourier transform, by cuFFT or hipFFT.

#ifdef TELETENSOR_HIP
#include "shared/backends/rocm/fft.h"
#else
#include <cufft.h>
#endif

#include "shared/backends/gpu/kernels/steps.h"
#include "shared/backends/gpu/routines.h"

namespace teletensor::gpu {
namespace {

void check(cufftResult status, std::string_view doing) {
  if (status == CUFFT_SUCCESS) return;
  fail(kFftName, doing, concat("status ", int(status)), status == CUFFT_ALLOC_FAILED);
}

// For the transforms of one contiguous tensor, in place.
class FftPlan {
 public:
  FftPlan() { check(cufftCreate(&handle_), "start"); }
  FftPlan(const FftPlan&) = delete;
  FftPlan& operator=(const FftPlan&) = delete;
  ~FftPlan() { cufftDestroy(handle_); }

  // False if the library can't do that length.
  bool make(const Array& data) {
    long long length = data.size_back(2);
    // Its workspace then comes from the pool, where it counts and is shared.
    check(cufftSetAutoAllocation(handle_, 0), "plan a transform");
    const cufftResult status =
        cufftMakePlanMany64(handle_, 1, &length, nullptr, 1, length, nullptr, 1, length,
                            data.dtype == DType::kF64 ? CUFFT_Z2Z : CUFFT_C2C,
                            data.count() / 2 / length, &workspace_bytes_);
    if (status == CUFFT_INVALID_SIZE || status == CUFFT_NOT_SUPPORTED) return false;
    check(status, "plan a transform");
    return true;
  }

  void execute(const Array& data, int direction, Run& run) const {
    check(cufftSetStream(handle_, run.stream()), "run a transform");
    if (workspace_bytes_ > 0)
      check(cufftSetWorkArea(handle_, run.scratch(workspace_bytes_)), "take its workspace");
    auto* const wide = static_cast<cufftDoubleComplex*>(data.data);
    auto* const narrow = static_cast<cufftComplex*>(data.data);
    check(data.dtype == DType::kF64 ? cufftExecZ2Z(handle_, wide, wide, direction)
                                    : cufftExecC2C(handle_, narrow, narrow, direction),
          "run a transform");
  }

 private:
  cufftHandle handle_{};
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

Routine fft_routine(const ops::CheckedCall& call) {
  if (!is<ops::Fft>(call)) return {};
  return [kept = std::make_shared<std::unique_ptr<FftPlan>>()](const Frame& frame, Run& run) {
    const Array& result = frame.outputs[0];
    if (result.size_back(2) == 1) return false;
    const auto lock = run.gpu().lock_libraries();
    if (!*kept) {
      auto plan = std::make_unique<FftPlan>();
      if (!plan->make(result)) return false;
      *kept = std::move(plan);
    }
    copy(result, frame.array(0), run);
    (*kept)->execute(result, frame.flag(1) ? CUFFT_INVERSE : CUFFT_FORWARD, run);
    return true;
  };
}

}  // namespace teletensor::gpu
