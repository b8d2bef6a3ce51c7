// What computes for a worker or for the C++ library: memory, copies, ops and a wait. The caller
// checks every view and range first. Work may still be running on a device when a call returns, but
// it takes effect in the order of the calls. Failures are thrown as Error. Any thread may call a
// backend, and several may run one kernel at once, except that `aten::` ops are for one thread
// only.
#pragma once

#include <complex>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shared/ops/signature.h"

namespace teletensor {

struct DeviceName {
  std::string kind;  // "cpu" or "cuda".
  std::uint32_t index = 0;
};

// A backend's memory on one device.
class Buffer {
 public:
  virtual ~Buffer() = default;
};

// A tensor operand. The buffer is null if the tensor has no elements.
struct View {
  Buffer* buffer = nullptr;
  std::uint64_t offset = 0;  // In elements.
};

// The string is a host tensor's bytes.
using Operand =
    std::variant<View, std::string_view, bool, std::int64_t, double, std::complex<double>>;

struct Call {
  std::vector<Operand> operands;  // As in Signature::operand_arguments().
  std::uint64_t seed = 0;

  // The kernel adds a buffer for each new tensor, which may be null for an empty one. Nothing else
  // refers to that memory, and the tensor starts at its first byte.
  std::vector<std::unique_ptr<Buffer>> outputs;
  // The kernel fills this in if the signature doesn't declare its outputs.
  std::vector<Result> results;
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

// One device's end of a backend's own collectives among the devices of one host, such as an NCCL
// communicator. Each end gets the same calls in the same order, one at a time, and only once all
// have agreed on them. The calls return at once. Destroying it abandons the call in progress.
class NodeCollective {
 public:
  virtual ~NodeCollective() = default;

  // `to` is set only at the root, where it may be `from`. The reduction is never a mean.
  virtual void reduce(Region from, Region to, DType dtype, collective::Reduction reduction,
                      std::size_t root) = 0;
  virtual void broadcast(Region data, std::size_t root) = 0;
  // Whether the last call is complete. Throws if it has failed.
  virtual bool finished() = 0;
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

  // End `index` of the `count` that share the key, which may be in other processes. With none, a
  // node's peers exchange chunks through `read` and `write`, as different nodes do.
  virtual std::unique_ptr<NodeCollective> node_collective(DeviceId /*device*/,
                                                          std::string_view /*key*/,
                                                          std::size_t /*index*/,
                                                          std::size_t /*count*/) {
    return nullptr;
  }
};

struct BackendOptions {
  std::vector<DeviceName> devices;  // If none: every GPU, or else one CPU device.
  unsigned threads = 0;             // For ops on the CPU; 0 leaves it to the backend.
};

// A plugin is a shared library that exports a function of this type as `teletensor_make_backend`.
using MakeBackend = Backend*(const BackendOptions&);

// Loads the plugin of that name for the life of the process.
std::unique_ptr<Backend> load_backend(std::string_view name, const BackendOptions& options);

// "cpu:N" for N devices, or "cuda:0,1" for those GPUs. "auto" gives none.
std::vector<DeviceName> parse_devices(std::string_view text);

}  // namespace teletensor
