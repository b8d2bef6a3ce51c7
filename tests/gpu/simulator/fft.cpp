// cuFFT or hipFFT, by its definition.

#ifdef TELETENSOR_HIP
#include <hipfft/hipfft.h>
#define FFT(name) hipfft##name
#define FFT_CODE(name) HIPFFT_##name
#else
#include <cufft.h>
#define FFT(name) cufft##name
#define FFT_CODE(name) CUFFT_##name
#endif

#include <atomic>
#include <complex>
#include <map>
#include <numbers>
#include <vector>

#include "tests/gpu/simulator/machine.h"

using namespace teletensor::simulator;
using Index = std::int64_t;

namespace {

constexpr std::size_t kWorkspaceBytes = 1024;

struct Transform {
  Index length = 0;
  Index batch = 0;
  Stream stream = nullptr;
  void* workspace = nullptr;
};

Transform& transform(FFT(Handle) plan) {
  static std::mutex mutex;
  static auto& by_handle = *new std::map<FFT(Handle), Transform>;
  const std::scoped_lock lock(mutex);
  return by_handle[plan];
}

template <class T>
FFT(Result)
run_transform(FFT(Handle) plan, const void* from, void* to, int direction) {
  const Transform given = transform(plan);
  if (given.length == kUncapturableLength && invalidate_capture(given.stream))
    return FFT_CODE(EXEC_FAILED);
  require_on_gpu(given.workspace, kWorkspaceBytes);
  require_on_gpu(to, given.batch * given.length * sizeof(std::complex<T>));
  const auto work = [=, n = given.length] {
    std::vector<std::complex<double>> roots(n);
    for (Index i = 0; i < n; ++i)
      roots[i] = std::polar(1.0, direction * 2 * std::numbers::pi * double(i) / double(n));
    for (Index first = 0; first < given.batch * n; first += n) {
      const auto* const start = static_cast<const std::complex<T>*>(from) + first;
      const std::vector<std::complex<double>> signal(start, start + n);
      for (Index k = 0; k < n; ++k) {
        std::complex<double> total;
        for (Index i = 0; i < n; ++i) total += signal[i] * roots[i * k % n];
        static_cast<std::complex<T>*>(to)[first + k] = std::complex<T>(total);
      }
    }
  };
  return enqueue(given.stream, work) == VENDOR(Success) ? FFT_CODE(SUCCESS) : FFT_CODE(EXEC_FAILED);
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are the vendors'
extern "C" {

FFT(Result) FFT(Create)(FFT(Handle) * plan) {
  static std::atomic<std::intptr_t> last = 0;
  *plan = (FFT(Handle))++ last;  // NOLINT(performance-no-int-to-ptr): a number or a pointer
  return FFT_CODE(SUCCESS);
}

FFT(Result) FFT(Destroy)(FFT(Handle)) { return FFT_CODE(SUCCESS); }
FFT(Result) FFT(SetAutoAllocation)(FFT(Handle), int) { return FFT_CODE(SUCCESS); }

FFT(Result)
FFT(MakePlanMany64)(FFT(Handle) plan, int rank, long long* lengths, long long* embedding, long long,
                    long long, long long*, long long, long long, FFT(Type), long long batch,
                    std::size_t* workspace_bytes) {
  require(rank == 1 && embedding == nullptr, "a transform is of contiguous rows");
  transform(plan) = {lengths[0], batch};
  *workspace_bytes = kWorkspaceBytes;
  return FFT_CODE(SUCCESS);
}

FFT(Result) FFT(SetStream)(FFT(Handle) plan, Stream stream) {
  transform(plan).stream = stream;
  return FFT_CODE(SUCCESS);
}

FFT(Result) FFT(SetWorkArea)(FFT(Handle) plan, void* workspace) {
  transform(plan).workspace = workspace;
  return FFT_CODE(SUCCESS);
}

FFT(Result) FFT(ExecC2C)(FFT(Handle) plan, FFT(Complex) * from, FFT(Complex) * to, int direction) {
  return run_transform<float>(plan, from, to, direction);
}

FFT(Result)
FFT(ExecZ2Z)(FFT(Handle) plan, FFT(DoubleComplex) * from, FFT(DoubleComplex) * to, int direction) {
  return run_transform<double>(plan, from, to, direction);
}
}
// NOLINTEND(readability-*)
