#include "shared/backends/gpu/libraries/nccl.h"

#ifdef TELETENSOR_HIP
#include "shared/backends/rocm/rccl.h"
#else
#include <nccl.h>
#endif

#include <condition_variable>
#include <cstring>
#include <thread>
#include <utility>

#include "shared/backends/gpu/gpu_info.h"
#include "shared/backends/gpu/kernels/steps.h"
#include "teletensor/collective_config.h"

namespace teletensor::gpu {
namespace {

using namespace std::chrono_literals;
using collective::Reduction;
using Clock = std::chrono::steady_clock;
using Kind = NodeStep::Kind;

constexpr auto kSpinTime = 1ms;
constexpr auto kPollInterval = 100us;
// For the other ends to finish too, before this one aborts.
constexpr auto kFinalizeTime = 3s;
// For an end's thread to be done with NCCL.
constexpr auto kStopTime = 5s;
// For an aborted kernel to end.
constexpr auto kAbortTime = 4s;

void check(ncclResult_t status, std::string_view doing) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  fail(kNcclName, doing,
       concat(ncclGetErrorString(status), " ", printable(ncclGetLastError(nullptr)),
              "; with NCCL_DEBUG=WARN set, it logs more"),
       false);
}

std::optional<ncclDataType_t> type_of(DType dtype) {
  switch (dtype) {
    case DType::kU8:
      return ncclUint8;
    case DType::kU32:
      return ncclUint32;
    case DType::kU64:
      return ncclUint64;
    case DType::kI8:
      return ncclInt8;
    case DType::kI32:
      return ncclInt32;
    case DType::kI64:
      return ncclInt64;
    case DType::kF16:
      return ncclFloat16;
    case DType::kBF16:
      return ncclBfloat16;
    case DType::kF32:
      return ncclFloat32;
    case DType::kF64:
      return ncclFloat64;
    default:
      return std::nullopt;
  }
}

// Not ncclAvg for a mean, which would round each peer's share.
ncclRedOp_t operator_of(Reduction reduction) {
  return reduction == Reduction::kProduct ? ncclProd
         : reduction == Reduction::kMin   ? ncclMin
         : reduction == Reduction::kMax   ? ncclMax
                                          : ncclSum;
}

// A round, with addresses in place of its buffers.
struct Round {
  struct Step {
    Kind kind;
    const char* from;
    char* to;
    std::size_t size_bytes;  // Of one end's part.
    int peer;
  };

  std::vector<Step> steps;
  DType dtype;
  Reduction reduction;
  std::uint32_t divisor;
};

// For one thread, with the GPU current. Each wait ends early, by throwing, once `stop` is set.
class Communicator {
 public:
  Communicator(const ncclUniqueId& id, const std::atomic<bool>& stop)
      : id_(id), local_end_({id.internal, sizeof id.internal}), stop_(stop) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  // An abort only tells a kernel to end. Until it has, it may still write the round's memory.
  ~Communicator() {
    if (comm_ == nullptr) return;
    ncclCommAbort(comm_);
    try {
      const Event ended(stream_.get());
      for (const auto deadline = Clock::now() + kAbortTime;
           !ended.passed() && Clock::now() < deadline;) {
        std::this_thread::sleep_for(kPollInterval);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a ruined context runs no kernel
    }
  }

  void join(int index, int count) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.netName = "Socket";  // All of it is on one host, so it needs no network adapter.
    check(ncclCommInitRankConfig(&comm_, count, id_, index, &config), "join the node's GPUs");
    poll([this] { return is_settled("join the node's GPUs"); });
  }

  void run(const Round& round) {
    launch(round);
    if (round.steps.empty()) return;
    drain();
    if (round.divisor == 1) return;
    // Not earlier: loading a kernel may wait for NCCL's, and hold up a peer in this process.
    for (const Round::Step& step : round.steps) {
      if (step.kind > Kind::kReduce || step.to == nullptr) continue;
      BlockingCalls calls;
      const std::shared_lock may_block(calls);
      divide(step.to, round.dtype, step.size_bytes / info(round.dtype).size_bytes, round.divisor,
             stream_.get());
    }
    drain();
  }

  // If this doesn't succeed in time, the destructor aborts.
  void leave() {
    check(ncclCommFinalize(comm_), "leave");
    for (const auto deadline = Clock::now() + kFinalizeTime; !is_settled("leave");) {
      if (Clock::now() > deadline) return;
      std::this_thread::sleep_for(1ms);
    }
    BlockingCalls calls;
    const std::shared_lock may_block(calls);  // It frees memory.
    check(ncclCommDestroy(std::exchange(comm_, nullptr)), "leave");
  }

 private:
  void launch(const Round& round) {
    LocalEnd::Launch together(local_end_);
    poll([&] { return together.may_begin(); });
    if (round.steps.empty()) return;
    check(ncclGroupStart(), "start a collective");
    ncclResult_t status = ncclSuccess;
    for (const Round::Step& step : round.steps) {
      if (status == ncclSuccess || status == ncclInProgress) status = enqueue(step, round);
    }
    const ncclResult_t ended = ncclGroupEnd();  // Even after a failure, or the group stays open.
    check(status, "start a collective");
    check(ended, "start a collective");
    // Until then, its kernels may not be in the stream.
    poll([this] { return is_settled("start a collective"); });
  }

  ncclResult_t enqueue(const Round::Step& step, const Round& round) const {
    const auto& [kind, from, to, size_bytes, peer] = step;
    cudaStream_t stream = stream_.get();
    if (kind == Kind::kSend) return ncclSend(from, size_bytes, ncclUint8, peer, comm_, stream);
    if (kind == Kind::kReceive) return ncclRecv(to, size_bytes, ncclUint8, peer, comm_, stream);
    if (kind == Kind::kBroadcast)
      return ncclBroadcast(from, to, size_bytes, ncclUint8, peer, comm_, stream);
    if (kind == Kind::kAllGather)
      return ncclAllGather(from, to, size_bytes, ncclUint8, comm_, stream);
    const std::size_t count = size_bytes / info(round.dtype).size_bytes;
    const ncclDataType_t type = type_of(round.dtype).value_or(ncclNumTypes);
    const ncclRedOp_t how = operator_of(round.reduction);
    if (kind == Kind::kReduceScatter)
      return ncclReduceScatter(from, to, count, type, how, comm_, stream);
    return kind == Kind::kReduce ? ncclReduce(from, to, count, type, how, peer, comm_, stream)
                                 : ncclAllReduce(from, to, count, type, how, comm_, stream);
  }

  bool is_settled(std::string_view doing) const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), doing);
    check(state, doing);
    return state == ncclSuccess;
  }

  // A kernel whose peer has failed never ends, so a plain wait won't do.
  void drain() const {
    const Event done(stream_.get());
    poll([&] { return is_settled("run a collective") && done.passed(); });
  }

  template <class Condition>
  void poll(const Condition& condition) const {
    for (const auto start = Clock::now(); !condition();) {
      if (stop_) throw Error(ErrorKind::kCancelled, "the collective was abandoned");
      if (Clock::now() - start < kSpinTime) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kPollInterval);
      }
    }
  }

  ncclUniqueId id_;
  LocalEnd local_end_;
  const std::atomic<bool>& stop_;
  Stream stream_ = make_stream(/*urgent=*/true);
  ncclComm_t comm_ = nullptr;
};

// What an end shares with its thread, which may outlive it.
struct CommandQueue {
  void wait_for_exit() {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, kStopTime, [this] { return !running; });
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Round> next;
  bool joined = false;
  bool busy = false;
  bool running = false;
  std::optional<Error> failure;
  std::atomic<bool> stop = false;
};

// Keeps a program from unloading the runtime while a thread is still leaving its communicator.
class Leavers {
 public:
  ~Leavers() {
    for (const auto& commands : queues_) {
      if (commands->stop) commands->wait_for_exit();
    }
  }

  void add(const std::shared_ptr<CommandQueue>& commands) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(queues_, [](const auto& old) { return old.use_count() == 1; });
    queues_.push_back(commands);
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<CommandQueue>> queues_;
};

void serve(CommandQueue& commands, Communicator& communicator) {
  std::unique_lock lock(commands.mutex);
  commands.joined = true;
  for (;;) {
    commands.changed.wait(lock, [&] { return commands.next || commands.stop; });
    const std::optional<Round> round = std::exchange(commands.next, std::nullopt);
    lock.unlock();
    if (!round) return communicator.leave();
    if (commands.stop) return;
    communicator.run(*round);
    lock.lock();
    commands.busy = false;
  }
}

class NcclEnd final : public NodeCollective {
 public:
  NcclEnd(RuntimeGpu& gpu, int index, int count, Locate locate)
      : gpu_(gpu), index_(index), count_(count), locate_(locate) {}

  // An orderly exit waits for the other ends, which this thread may destroy next. So it waits only
  // for an abort, after which the round's memory is the caller's again.
  ~NcclEnd() override {
    std::unique_lock lock(commands_->mutex);
    commands_->stop = true;
    const bool busy = commands_->busy;
    lock.unlock();
    commands_->changed.notify_all();
    if (busy) commands_->wait_for_exit();
  }

  std::string device_identity() const override { return require_gpu(gpu_.index()).identity; }
  bool reaches(Buffer& buffer) const override { return locate_(buffer).gpu == &gpu_; }

  // Its minimum and maximum of floats pass over a NaN, where ours give it.
  bool can_reduce(DType dtype, Reduction reduction) const override {
    return type_of(dtype) &&
           reduction <= (kFloats.contains(dtype) ? Reduction::kProduct : Reduction::kMax);
  }

  std::unique_ptr<Fence> take_turn(const void* group) override {
    return take_turn_on(gpu_.index(), group);
  }

  std::string invite() override {
    const OnGpu current(gpu_.index());
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id), "invite the node's GPUs");
    return {id.internal, sizeof id.internal};
  }

  void join(std::string_view invitation) override {
    ncclUniqueId id{};
    if (invitation.size() != sizeof id.internal)
      throw Error(ErrorKind::kProtocol, "an invitation is not ", kNcclName, "'s");
    std::memcpy(id.internal, invitation.data(), sizeof id.internal);
    const std::scoped_lock lock(commands_->mutex);
    std::thread(work, commands_, gpu_.index(), id, index_, count_).detach();
    commands_->running = true;
  }

  bool has_joined() override {
    const std::scoped_lock lock(commands_->mutex);
    if (const std::optional<Error>& failure = commands_->failure) throw Error(*failure);
    return commands_->joined;
  }

  void start(const NodeRound& round) override {
    Round own{{}, round.dtype, round.reduction, round.divisor};
    for (const auto& [kind, from, to, peer] : round.steps) {
      const auto [least, most] = std::minmax(from.size_bytes, to.size_bytes);
      own.steps.push_back(
          {kind, address_of(from), address_of(to), least > 0 ? least : most, int(peer)});
    }
    {
      const std::scoped_lock lock(commands_->mutex);
      commands_->next = std::move(own);
      commands_->busy = true;
    }
    commands_->changed.notify_all();
  }

  bool finished() override {
    const std::scoped_lock lock(commands_->mutex);
    if (const std::optional<Error>& failure = commands_->failure) throw Error(*failure);
    return !commands_->busy;
  }

 private:
  static void work(const std::shared_ptr<CommandQueue>& commands, int gpu, const ncclUniqueId& id,
                   int index, int count) {
    std::optional<Error> failure;
    try {
      const OnGpu current(gpu);
      Communicator communicator(id, commands->stop);
      communicator.join(index, count);
      // After NCCL's own static objects, so that it is destroyed before them.
      static Leavers leavers;
      leavers.add(commands);
      serve(*commands, communicator);
    } catch (const std::exception&) {
      failure = current_error();
    }
    const std::scoped_lock lock(commands->mutex);
    commands->failure = std::move(failure);
    commands->running = false;
    commands->changed.notify_all();
  }

  char* address_of(const Region& region) const {
    if (region.size_bytes == 0) return nullptr;
    if (!reaches(*region.buffer))
      throw Error(ErrorKind::kValue, "a tensor is not on its peer's own GPU");
    return locate_(*region.buffer).data + region.offset_bytes;
  }

  RuntimeGpu& gpu_;
  int index_;
  int count_;
  Locate locate_;
  std::shared_ptr<CommandQueue> commands_ = std::make_shared<CommandQueue>();
};

}  // namespace

std::unique_ptr<NodeCollective> make_nccl_end(RuntimeGpu& gpu, std::size_t index, std::size_t count,
                                              Locate locate) {
  return std::make_unique<NcclEnd>(gpu, index, count, locate);
}

}  // namespace teletensor::gpu
