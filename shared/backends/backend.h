// A Backend computes for a worker or for the C++ library. It allocates, copies, runs ops and waits.
// The caller checks every view and range first. Work may still be running on a device when a call
// returns, but it takes effect in the order of the calls. Failures are thrown as Error, and one of
// kind kSessionEnded means that the device is lost to this process. Any thread may call a backend,
// and several may run one kernel at once, except that `aten::` ops are for one thread only.
#pragma once

#include <chrono>
#include <complex>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shared/ops/signature.h"

namespace teletensor {

struct DeviceName {
  std::string kind;  // "cpu", or the name of its plugin.
  std::uint32_t index = 0;
};

// A backend's memory on one device.
class Buffer {
 public:
  virtual ~Buffer() = default;

  // A worker raises this whenever the bytes may change, so that a backend can tell whether what it
  // has learned about them still holds.
  std::uint64_t version = 0;
};

// A tensor operand. The buffer is null if the tensor has no elements.
struct View {
  Buffer* buffer = nullptr;
  std::uint64_t offset = 0;  // In elements.
};

// The string is a host tensor's bytes.
using Operand =
    std::variant<View, std::string_view, bool, std::int64_t, double, std::complex<double>>;

// The verdict on an op's values, such as its indices. It waits until the device has looked at them,
// but not for any later work, and throws if they were bad. The op's outputs are then meaningless,
// and the tensors that it would have updated are unchanged.
using Check = std::function<void()>;

struct Call {
  // For a kernel whose verdict is not in yet.
  void add_check(Check verdict) {
    if (!takes_check) return verdict();
    check = std::move(verdict);
  }

  std::vector<Operand> operands;  // As in Signature::operand_arguments().
  std::uint64_t seed = 0;
  // Whether the caller takes the `check` and calls it later. Otherwise `run` waits for it.
  bool takes_check = false;
  // Whether a Recorder is taking the call's work, which then doesn't run.
  bool is_recorded = false;

  // The kernel adds a buffer for each new tensor, which may be null for an empty one. Nothing else
  // refers to that memory, and the tensor starts at its first byte.
  std::vector<std::unique_ptr<Buffer>> outputs;
  // The kernel fills this in if the signature doesn't declare its outputs.
  std::vector<Result> results;
  Check check;
  std::vector<std::string> warnings;  // For the user to read.
  // The kernel sets this if a recording of the call would be right whatever its tensors hold. One
  // that draws random numbers or has a verdict to give is not.
  bool can_be_recorded = false;
};

// A signature made ready to run many times.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Call& call) = 0;
};

// Bytes of a buffer, which is null if there are none.
struct Region {
  Buffer* buffer = nullptr;
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
};

namespace collective {
enum class Reduction : std::uint8_t;
}

// A point in the order of a backend's work.
class Fence {
 public:
  virtual ~Fence() = default;
  // Whether the work before it is complete. It never waits.
  virtual bool passed() = 0;
};

// The time at which a device has come to a point in its work.
class Timestamp {
 public:
  virtual ~Timestamp() = default;
  // Waits until the device has come to both. They must be of one device.
  virtual std::chrono::nanoseconds since(Timestamp& earlier) = 0;
};

// One end's part in something that a node's devices do together.
struct NodeStep {
  enum class Kind : std::uint8_t {
    kAllReduce,
    kReduceScatter,  // `from` has an equal part for each end, in their order.
    kReduce,         // Only the peer has a `to`.
    kAllGather,      // `to` has an equal part for each end, in their order.
    kBroadcast,      // Only the peer has a `from`.
    kSend,
    kReceive,
  };

  Kind kind = Kind::kAllReduce;
  Region from;
  Region to;  // May be `from`.
  std::size_t peer = 0;
};

// Steps that run at once. There may be none, but each has bytes.
struct NodeRound {
  std::vector<NodeStep> steps;
  DType dtype = DType::kU8;
  collective::Reduction reduction{};  // A mean adds.
  std::uint32_t divisor = 1;          // For the results of the reductions.
};

// One device's end of a backend's own collectives among the devices of one host, such as an NCCL
// communicator. No call waits. Destroying it abandons the round in progress.
class NodeCollective {
 public:
  virtual ~NodeCollective() = default;

  // Ends work together only if these all differ.
  virtual std::string device_identity() const = 0;
  virtual bool reaches(Buffer& buffer) const = 0;
  virtual bool can_reduce(DType dtype, collective::Reduction reduction) const = 0;

  // A place in the device's queue of calls, which is given up when it is destroyed. It has passed
  // when no call of another group is ahead of it. A call's rounds may start only then, since two
  // groups whose rounds reach two devices in opposite orders would wait for each other for ever.
  virtual std::unique_ptr<Fence> take_turn(const void* group) = 0;

  // End 0 makes the invitation, once, and then every end joins with it.
  virtual std::string invite() = 0;
  virtual void join(std::string_view invitation) = 0;
  // Throws if it never will.
  virtual bool has_joined() = 0;

  // The ends start matching rounds, one at a time, on memory that no other work is using.
  virtual void start(const NodeRound& round) = 0;
  // Whether the last round is complete. Throws if it has failed.
  virtual bool finished() = 0;
};

// Work that a device does again on the same memory, for the price of one launch, such as a CUDA
// graph.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual void launch() = 0;
};

// Makes recordings on one device, for one thread. What is allocated while it records comes from
// memory of its own, which lasts as long as it does and is used again by later recordings. So a
// recording can count on a buffer's bytes only where the buffer was alive in the order of
// recording.
class Recorder {
 public:
  virtual ~Recorder() = default;

  // Between these two the thread's work on the device is recorded. The second throws if that work
  // can't be repeated.
  virtual void begin() = 0;
  virtual std::unique_ptr<Recording> end() = 0;

  virtual const void* address(Buffer& buffer) = 0;
  // The same memory, which it doesn't keep alive.
  virtual std::unique_ptr<Buffer> alias(Buffer& buffer) = 0;
  // Copies the bytes at the same offset in both, in the order of the ops.
  virtual void copy(Buffer& to, Buffer& from, std::uint64_t offset_bytes,
                    std::uint64_t size_bytes) = 0;
};

// What a backend that keeps freed memory for reuse has taken from one device.
struct MemoryUse {
  std::uint64_t in_use_bytes = 0;    // By tensors and scratch.
  std::uint64_t reserved_bytes = 0;  // That, and the freed memory.
  std::uint64_t peak_reserved_bytes = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::vector<DeviceName> devices() const = 0;
  virtual std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) = 0;
  virtual void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) = 0;
  virtual void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) = 0;
  // Refuses an op that it lacks or forbids. The signature outlives the kernel.
  virtual std::unique_ptr<Kernel> prepare(const Signature& signature) = 0;
  virtual void synchronize() = 0;

  // Does now the slow work that the device's first use would otherwise begin with.
  virtual void warm_up(DeviceId /*device*/) {}
  // Throws, with the cause and the remedy, unless the libraries that the backend opens only when an
  // op needs them work on that device.
  virtual void try_libraries(DeviceId /*device*/) {}

  // Nothing if the backend keeps no account of its memory. It then ignores the next two as well.
  virtual std::optional<MemoryUse> memory_use(DeviceId /*device*/) { return std::nullopt; }
  virtual void reset_peak_memory(DeviceId /*device*/) {}
  // The most that it may reserve. An allocation that would take more fails.
  virtual void limit_memory(DeviceId /*device*/, std::uint64_t /*size_bytes*/) {}
  // Gives the freed memory that it keeps back to the devices.
  virtual void release_cached_memory() {}

  // After the work so far on those regions' devices, or null if work is complete when calls return.
  virtual std::unique_ptr<Fence> fence(std::span<const Region> /*regions*/) { return nullptr; }
  // The same for all of the devices.
  virtual std::unique_ptr<Fence> fence_all() { return nullptr; }
  // After the work so far on that device, or null if work is complete when calls return.
  virtual std::unique_ptr<Timestamp> timestamp(DeviceId /*device*/) { return nullptr; }
  // For bytes that no unfinished work uses. They wait for the copy, and for nothing before it.
  virtual void write_unordered(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) {
    write(buffer, offset_bytes, from);
  }
  virtual void read_unordered(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) {
    read(buffer, offset_bytes, into);
  }

  // As `read`, but `done` may be called later and on another thread. It gets the failure, or null.
  virtual void read_later(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into,
                          const std::function<void(std::exception_ptr)>& done) {
    read(buffer, offset_bytes, into);
    done(nullptr);
  }

  // Where the buffer is in this process's memory, or null if it is elsewhere.
  virtual char* host_address(Buffer& /*buffer*/) { return nullptr; }
  // A buffer on someone else's host memory, or null if the backend can't compute there.
  virtual std::unique_ptr<Buffer> borrow(void* /*data*/, std::uint64_t /*size_bytes*/,
                                         const std::shared_ptr<void>& /*owner*/) {
    return nullptr;
  }

  // What a session needs of the backend besides its buffers, for when it is parked. A backend of
  // this or a later release takes it back, in another process.
  virtual std::string describe_state() { return {}; }
  virtual void restore_state(std::string_view /*state*/) {}

  // Null if the backend has no quicker way to repeat ops than to run them again.
  virtual std::unique_ptr<Recorder> recorder(DeviceId /*device*/) { return nullptr; }

  // End `index` of `count`, which may be in other processes. With none, a node's peers exchange
  // chunks as different nodes do.
  virtual std::unique_ptr<NodeCollective> node_collective(DeviceId /*device*/,
                                                          std::size_t /*index*/,
                                                          std::size_t /*count*/) {
    return nullptr;
  }
};

struct BackendOptions {
  std::vector<DeviceName> devices;  // If none, one CPU device.
  unsigned threads = 0;             // For ops on the CPU; 0 leaves it to the backend.
};

}  // namespace teletensor
