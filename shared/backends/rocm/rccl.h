// RCCL has NCCL's names. That of Debian 13 is from before communicators could be non-blocking, so
// there the thread of an end that waits for a lost peer to join lasts as long as its process.
#pragma once

#include <rccl/rccl.h>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 14, 0)
#define NCCL_CONFIG_INITIALIZER \
  {                             \
  }

struct ncclConfig_t {
  int blocking;
  const char* netName;
};

inline constexpr ncclResult_t ncclInProgress = ncclNumResults;

inline ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }

inline ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int count, ncclUniqueId id, int rank,
                                           ncclConfig_t* /*config*/) {
  return ncclCommInitRank(comm, count, id, rank);
}
#endif
