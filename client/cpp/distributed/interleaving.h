// One thread may call `backward` for several replicas in turn. If their graphs have an all-reduce,
// the first pass can't get past it until the last has reached it. So a pass that is stuck is set
// aside, and goes on inside the thread's later calls of `backward`.
#pragma once

#include <memory>

namespace teletensor::detail {

class InterleavedPass {
 public:
  virtual ~InterleavedPass() = default;

  virtual bool is_over() const = 0;
  // Runs what needs no other replica, and says whether there was any.
  virtual bool advance() = 0;
  // Waits for other threads' replicas. It returns false at once if this thread's own are missing.
  virtual bool wait() = 0;
};

// Takes that pass and this thread's unfinished ones as far as they can go.
void interleave_with_unfinished(std::shared_ptr<InterleavedPass> latest);

}  // namespace teletensor::detail
