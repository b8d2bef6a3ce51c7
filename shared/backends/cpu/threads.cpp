#include "shared/backends/cpu/threads.h"

#include <omp.h>

#include <algorithm>

namespace teletensor::cpu {

void divide(Index count, Index cost, host::RangeTask task) {
  // Less than this takes about as long as waking a thread.
  constexpr double kElementsPerThread = 16384;
  const double worthwhile =
      std::min(double(count), double(count) * double(cost) / kElementsPerThread);
  if (worthwhile < 2 || omp_in_parallel() != 0 || omp_get_max_threads() == 1) return task(0, count);
  std::exception_ptr failure;
  // Always the whole team: libgomp ends and restarts threads when its size changes.
#pragma omp parallel
  {
    const Index workers = Index(std::min(worthwhile, double(omp_get_num_threads())));
    const Index share = divide_up(count, workers);
    const Index begin = share * omp_get_thread_num();
    try {
      if (begin < count) task(begin, begin + std::min(share, count - begin));
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace teletensor::cpu
