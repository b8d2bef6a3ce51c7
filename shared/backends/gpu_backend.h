// This is what the backends that compute on GPUs have in common: copies, waits and collectives. A
// GPU's plugin does those for any memory, so the LibTorch backend gets the same ones.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "shared/backends/backend.h"

namespace teletensor {

class Gpu;

struct GpuAddress {
  Gpu* gpu = nullptr;
  char* data = nullptr;
};

using Locate = GpuAddress (*)(Buffer& buffer);

// A few bytes on their way from a GPU to the host. It has passed once they have arrived.
class Readback : public Fence {
 public:
  static constexpr std::size_t kMaxBytes = 16;

  // Waits for the ops that came before it, and for no later one.
  virtual std::string_view bytes() = 0;
};

// One GPU, with the stream that a backend's ops run on. It lasts as long as the process, and any
// thread may use it. The methods are those of Backend.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual void write(char* to, std::string_view from) = 0;
  virtual void read(const char* from, std::span<char> into) = 0;
  virtual void write_unordered(char* to, std::string_view from) = 0;
  virtual void read_unordered(const char* from, std::span<char> into) = 0;
  // Zeroes the bytes, in the order of the ops. A driver may not promise to clear what it allocates,
  // so new memory may hold what another user's program left there.
  virtual void clear(char* data, std::size_t size_bytes) = 0;
  virtual void synchronize() = 0;
  virtual std::unique_ptr<Fence> fence() = 0;
  virtual std::unique_ptr<Timestamp> timestamp() = 0;
  virtual std::unique_ptr<NodeCollective> node_collective(std::size_t index, std::size_t count,
                                                          Locate locate) = 0;

  // Copies the bytes as the ops so far leave them, and returns at once.
  virtual std::unique_ptr<Readback> read_soon(const char* from, std::size_t size_bytes) = 0;

  // As in Recorder. Only `copy` and the ops are recorded, and one thread records at a time.
  virtual void begin_recording() = 0;
  virtual std::unique_ptr<Recording> end_recording() = 0;
  // The vendor's stream that this thread's ops must go to while it records, or else null.
  virtual void* recording_stream() const = 0;
  virtual void copy(char* to, const char* from, std::size_t size_bytes) = 0;

  // Throws kSessionEnded if an error has ruined the GPU's context.
  virtual void require_healthy() = 0;

  // Hold this, with a std::shared_lock, around whatever may make the driver wait for a whole GPU.
  // That is any op, allocation or release. It keeps those out of the middle of a collective's
  // launch.
  virtual void lock_shared() = 0;
  virtual void unlock_shared() = 0;
};

using OpenGpu = Gpu*(std::uint32_t index);

// A backend adds the memory: where allocations come from while it records, and aliases.
class GpuRecorder : public Recorder {
 public:
  GpuRecorder(Gpu& gpu, Locate locate) : gpu_(gpu), locate_(locate) {}

  void begin() override;
  std::unique_ptr<Recording> end() override;
  const void* address(Buffer& buffer) override { return locate_(buffer).data; }
  void copy(Buffer& to, Buffer& from, std::uint64_t offset_bytes,
            std::uint64_t size_bytes) override;

 protected:
  virtual void use_own_memory(bool uses) = 0;

 private:
  Gpu& gpu_;
  Locate locate_;
};

class GpuBackend : public Backend {
 public:
  GpuBackend(std::vector<DeviceName> devices, OpenGpu* open, Locate locate);

  std::vector<DeviceName> devices() const override { return names_; }
  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  void write_unordered(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read_unordered(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  void synchronize() override;
  void warm_up(DeviceId device) override { use(device); }
  std::optional<MemoryUse> memory_use(DeviceId device) override;
  void reset_peak_memory(DeviceId device) override;
  void limit_memory(DeviceId device, std::uint64_t size_bytes) override;
  void release_cached_memory() override;
  std::unique_ptr<Fence> fence(std::span<const Region> regions) override;
  std::unique_ptr<Fence> fence_all() override;
  std::unique_ptr<Timestamp> timestamp(DeviceId device) override { return use(device).timestamp(); }
  std::unique_ptr<NodeCollective> node_collective(DeviceId device, std::size_t index,
                                                  std::size_t count) override;

 protected:
  // Opens it on first use, so that a GPU which a session never uses costs nothing.
  Gpu& use(DeviceId device);
  std::uint32_t index_of(DeviceId device) const { return names_.at(std::size_t(device)).index; }

  // The backend's allocator on a GPU that has been opened.
  virtual MemoryUse measure_memory(Gpu& gpu, std::uint32_t index) = 0;
  virtual void reset_peak(Gpu& gpu, std::uint32_t index) = 0;
  virtual void cap_memory(Gpu& gpu, std::uint32_t index, std::uint64_t size_bytes) = 0;
  virtual void trim_memory(Gpu& gpu, std::uint32_t index) = 0;

 private:
  std::vector<DeviceName> names_;
  OpenGpu* open_;
  Locate locate_;
  std::mutex opening_;
  std::vector<std::optional<std::uint64_t>> cap_bytes_;
  std::vector<std::atomic<Gpu*>> opened_;
};

}  // namespace teletensor
