// The parts of hipCUB that a team uses, by their definitions. As in the real ones, only the first
// thread gets a reduction's result, and the storage is free again only after a barrier.
#pragma once

#include <hip/hip_runtime.h>

namespace rocprim {

inline void wave_barrier() { simulated::meet<SIMULATED_LANES>(); }

}  // namespace rocprim

namespace hipcub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int Count>
class Group {
 public:
  using TempStorage = std::array<T, Count>;

  explicit Group(TempStorage& storage) : storage_(storage) {}

  template <class Combine>
  T Reduce(T own, Combine combine, int with_items) {
    share(own);
    return threadIdx.x % Count == 0 ? fold(with_items, combine) : own;
  }

  template <class Combine>
  void InclusiveScan(T own, T& total, Combine combine, T& of_all) {
    share(own);
    total = fold((threadIdx.x % Count) + 1, combine);
    of_all = fold(Count, combine);
  }

 private:
  void share(T own) {
    storage_[threadIdx.x % Count] = own;
    simulated::meet<Count>();
  }

  template <class Combine>
  T fold(int count, Combine combine) const {
    T total = storage_[0];
    for (int i = 1; i < count; ++i) total = combine(total, storage_.at(i));
    return total;
  }

  TempStorage& storage_;
};

template <class T, int Count>
using WarpReduce = Group<T, Count>;
template <class T, int Count>
using WarpScan = Group<T, Count>;
template <class T, int Count>
using BlockReduce = Group<T, Count>;
template <class T, int Count, BlockScanAlgorithm>
using BlockScan = Group<T, Count>;

template <class T>
struct Uninitialized {
  T& Alias() { return value; }

  T value;
};

template <int Count, class T>
T ShuffleIndex(T own, int lane, unsigned /*mask*/) {
  static std::array<T, simulated::kThreads> values;
  values[threadIdx.x] = own;
  simulated::meet<Count>();
  const T found = values[(threadIdx.x / Count * Count) + lane];
  simulated::meet<Count>();
  return found;
}

}  // namespace hipcub
