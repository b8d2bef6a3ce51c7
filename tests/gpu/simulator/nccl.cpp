// NCCL or RCCL, as messages in files, so that its ranks can be in several processes.

#ifdef TELETENSOR_HIP
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <span>
#include <utility>

#include "shared/base/text.h"
#include "shared/collective/arithmetic.h"
#include "shared/tensor/dtype.h"
#include "tests/gpu/simulator/machine.h"

using namespace teletensor;
using namespace teletensor::simulator;
using collective::Reduction;
using std::filesystem::path;

namespace {

void post(const path& file, std::string_view bytes) {
  const path partial = file.string() + ".part";
  std::ofstream(partial, std::ios::binary) << bytes;
  std::filesystem::rename(partial, file);
}

std::string contents(const path& file) {
  return concat(std::ifstream(file, std::ios::binary).rdbuf());
}

// One rank's part in a call: it sends its bytes to some ranks, and combines what it gets.
struct Call {
  const void* from;
  void* to;
  std::size_t size_bytes;
  DType dtype;
  Reduction reduction;
  std::vector<path> sent, awaited;
  // In an all-gather each rank's bytes land apart. In a reduce-scatter each rank is sent its own.
  bool gathers = false;
  bool scatters = false;
};

// What this process has launched, by which it breaks or keeps the rules of NCCL's manual.
struct Launches {
  std::mutex mutex;
  std::map<int, std::string> running_by_gpu;  // The communicator whose kernel has not ended.
  // For each communicator that is not aborted, the all-reduces of each of its ranks here.
  std::map<std::string, std::map<int, int>> all_reduces;
};

Launches& launches() {
  static Launches& own = *new Launches;
  return own;
}

path folder() {
  // Like NCCL's own files, these must be under /dev/shm for a worker to make them.
  const char* const named = std::getenv("TELETENSOR_SIMULATOR_FOLDER");
  return named != nullptr ? named : "/dev/shm";
}

struct Group {
  bool open = false;
  ncclComm_t comm = nullptr;
  Stream stream = nullptr;
  std::vector<Call> calls;
  bool all_reduces = false;
};

thread_local Group group;

void complete(const Call& call) {
  for (const path& file : call.awaited) {
    const std::string bytes = contents(file);
    require(bytes.size() == call.size_bytes, "ranks make the same calls in the same order");
    auto* const to = static_cast<char*>(call.to);
    if (&file == call.awaited.data() || call.gathers) {
      std::ranges::copy(bytes, to + ((&file - call.awaited.data()) * bytes.size()));
    } else {
      collective::combine(call.dtype, call.reduction, to, to, bytes.data(),
                          bytes.size() / info(call.dtype).size_bytes);
    }
    std::filesystem::remove(file);
  }
}

}  // namespace

void teletensor::simulator::note_blocking_call() {
  const std::scoped_lock lock(launches().mutex);
  for (const auto& [id, by_rank] : launches().all_reduces) {
    for (const auto& [rank, count] : by_rank) {
      require(count == by_rank.begin()->second,
              "nothing may block between one collective's launches on a process's GPUs");
    }
  }
}

// NOLINTBEGIN(readability-*): the names are NCCL's
struct ncclComm {
  path file(const auto&... parts) const { return concat(prefix, parts...); }

  std::string prefix;

  int rank, count, gpu;
  std::map<std::pair<int, int>, int> messages;
  bool joined = false;
  bool stuck = false;
  ncclResult_t failure = ncclSuccess;
  // A group's kernels reach the stream only after its end has been asked about.
  std::function<void()> launch;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>();
};

namespace {

// -1 stands for every rank, and -2 for none.
ncclResult_t add(const void* from, int target, void* to, int source, std::size_t count,
                 ncclDataType_t type, ncclRedOp_t how, ncclComm_t comm, Stream stream) {
  using enum DType;
  constexpr std::array kDTypeOf = {kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBF16};
  constexpr std::array kReductionOf = {Reduction::kSum, Reduction::kProduct, Reduction::kMax,
                                       Reduction::kMin};
  require(group.open && comm->joined && !comm->launch,
          "a call is in a group, on a ready communicator");
  require(comm->gpu == current_gpu(), "a communicator's GPU is current");
  Call call{from, to, count * info(kDTypeOf.at(type)).size_bytes, kDTypeOf.at(type),
            kReductionOf.at(how)};
  const auto next = [comm](int sender, int receiver, bool incoming) {
    const int number = comm->messages[{incoming ? sender : receiver, incoming}]++;
    return comm->file(sender, "-", receiver, "-", number);
  };
  for (int other = 0; other < comm->count; ++other) {
    if (target == other || target == -1) call.sent.push_back(next(comm->rank, other, false));
    if (source == other || source == -1) call.awaited.push_back(next(other, comm->rank, true));
  }
  if (!call.sent.empty()) require_on_gpu(from, call.size_bytes);
  if (!call.awaited.empty()) require_on_gpu(to, call.size_bytes);
  if (count == kFailingCount && comm->rank == 1) comm->failure = ncclSystemError;
  comm->stuck |= count == kFailingCount || count == kEndlessCount;
  group.comm = comm;
  group.stream = stream;
  group.calls.push_back(std::move(call));
  return ncclSuccess;
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(ncclResult_t) { return "a simulated failure"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  concat(folder().native(), "/nccl-", random(), random(), gpu::kKind, "-")
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int count, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  require(config->blocking == 0, "a communicator can be aborted while it starts");
  require(std::string_view(id.internal).ends_with(concat(gpu::kKind, "-")),
          "NCCL and RCCL don't work together");
  *comm = new ncclComm{id.internal, rank, count, current_gpu()};
  if (rank == 1 && exists(folder() / kNoNcclFile)) return ncclSystemError;
  {
    const std::scoped_lock lock(launches().mutex);
    launches().all_reduces[id.internal][rank] = 0;
  }
  post((*comm)->file("rank-", rank), concat(current_gpu()));
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = ncclInProgress;
  for (int other = 0; !comm->joined && other < comm->count; ++other) {
    const path file = comm->file("rank-", other);
    if (!exists(file)) return ncclSuccess;
    require(other == comm->rank || contents(file) != concat(comm->gpu),
            "ranks are on distinct GPUs");
  }
  comm->joined = true;
  if (comm->launch) {
    std::exchange(comm->launch, nullptr)();
  } else {
    *state = comm->failure;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclInProgress; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  *comm->aborted = true;
  {
    const std::scoped_lock lock(launches().mutex);
    launches().all_reduces.erase(comm->prefix);
  }
  post(comm->file("gone-", comm->rank), "");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group = {true};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Group ended = std::exchange(group, {});
  if (ended.calls.empty()) return ncclSuccess;
  auto exchange = [calls = ended.calls, aborted = ended.comm->aborted, stuck = ended.comm->stuck,
                   started = false]() mutable {
    if (*aborted || stuck) return aborted->load();
    for (const Call& call : started ? std::span<const Call>() : calls) {
      for (std::size_t i = 0; i < call.sent.size(); ++i) {
        const std::size_t offset = call.scatters ? i * call.size_bytes : 0;
        post(call.sent[i], {static_cast<const char*>(call.from) + offset, call.size_bytes});
      }
    }
    started = true;
    for (const Call& call : calls) {
      if (!std::ranges::all_of(call.awaited, [](const path& file) { return exists(file); }))
        return false;
    }
    std::ranges::for_each(calls, complete);
    return true;
  };
  const auto kernel = [exchange, gpu = ended.comm->gpu]() mutable {
    if (!exchange()) return false;
    const std::scoped_lock lock(launches().mutex);
    launches().running_by_gpu.erase(gpu);
    return true;
  };
  ended.comm->launch = [kernel, stream = ended.stream, comm = ended.comm,
                        all_reduces = ended.all_reduces] {
    {
      const std::scoped_lock lock(launches().mutex);
      require(launches().running_by_gpu.try_emplace(comm->gpu, comm->prefix).second,
              "a GPU runs one communicator's kernel at a time, even after an abort");
      if (all_reduces && launches().all_reduces.contains(comm->prefix))
        ++launches().all_reduces[comm->prefix][comm->rank];
    }
    std::ignore = enqueue_task(stream, kernel);
  };
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm_t comm, Stream stream) {
  group.all_reduces = true;
  return add(from, -1, to, -1, count, type, how, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, Stream stream) {
  add(from, -1, to, -1, count, type, ncclSum, comm, stream);
  group.calls.back().gathers = true;
  require_on_gpu(to, group.calls.back().size_bytes * comm->count);
  post(comm->file("gathered-", comm->rank), "");
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t how, ncclComm_t comm, Stream stream) {
  add(from, -1, to, -1, count, type, how, comm, stream);
  group.calls.back().scatters = true;
  require_on_gpu(from, group.calls.back().size_bytes * comm->count);
  post(comm->file("scattered-", comm->rank), "");
  return ncclSuccess;
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t how, int root, ncclComm_t comm, Stream stream) {
  return add(from, root, to, root == comm->rank ? -1 : -2, count, type, how, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, Stream stream) {
  return add(from, root == comm->rank ? -1 : -2, to, root, count, type, ncclSum, comm, stream);
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, Stream stream) {
  return add(from, peer, nullptr, -2, count, type, ncclSum, comm, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      Stream stream) {
  return add(nullptr, -2, to, peer, count, type, ncclSum, comm, stream);
}
}
// NOLINTEND(readability-*)
