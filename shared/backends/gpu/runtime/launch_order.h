// This keeps one process's use of NCCL in the orders that its manual asks for. An NCCL kernel spins
// until its peers' kernels run, so anything that holds up a peer's launch can deadlock them all.
//
// - Each GPU runs one group's calls at a time, in the order in which they were made.
// - Where a process has several of a communicator's GPUs, nothing that may wait for a whole GPU
//   comes between the launches on them.
//
// Any thread may use it.
#pragma once

#include <string>

#include "shared/backends/backend.h"

namespace teletensor::gpu {

// As NodeCollective::take_turn.
std::unique_ptr<Fence> take_turn_on(int gpu, const void* group);

// The lock of Gpu::lock_shared. It has no state of its own, and a thread may take it again.
struct BlockingCalls {
  static void lock_shared();
  static void unlock_shared();
};

// Counts one of this process's ends of the communicator with that id, for as long as it lasts.
class LocalEnd {
 public:
  explicit LocalEnd(std::string id);
  LocalEnd(const LocalEnd&) = delete;
  LocalEnd& operator=(const LocalEnd&) = delete;
  ~LocalEnd();

  // One end's part in the communicator's next launch. Every local end must make one for each round,
  // and keep it until its kernels are in their stream.
  class Launch {
   public:
    explicit Launch(LocalEnd& end);
    Launch(const Launch&) = delete;
    Launch& operator=(const Launch&) = delete;
    ~Launch();

    // Whether all the local ends are ready, and the blocking calls have ended. It never waits.
    bool may_begin();

   private:
    std::pair<std::string, std::uint64_t> key_;
  };

 private:
  std::string id_;
  std::uint64_t launches_ = 0;
};

}  // namespace teletensor::gpu
