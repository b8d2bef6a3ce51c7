// What the backends that compute on GPUs have in common: copies, waits and collectives. The cuda
// plugin does those for any memory, so the LibTorch backend gets the same ones.
#pragma once

#include <atomic>
#include <mutex>

#include "shared/backends/backend.h"

namespace teletensor {

class Gpu;

struct GpuAddress {
  Gpu* gpu = nullptr;
  char* data = nullptr;
};

using Locate = GpuAddress (*)(Buffer& buffer);

// One GPU, with the stream that a backend's ops run on. It lasts as long as the process, and any
// thread may use it. The methods are those of Backend.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual void write(char* to, std::string_view from) = 0;
  virtual void read(const char* from, std::span<char> into) = 0;
  virtual void write_aside(char* to, std::string_view from) = 0;
  virtual void read_aside(const char* from, std::span<char> into) = 0;
  virtual void synchronize() = 0;
  virtual std::unique_ptr<Fence> fence() = 0;
  virtual std::unique_ptr<NodeCollective> node_collective(std::size_t index, std::size_t count,
                                                          Locate locate) = 0;

  // Throws kSessionEnded if an error has ruined the GPU's context.
  virtual void require_healthy() = 0;
};

// The cuda plugin exports these as `teletensor_check_gpu` and `teletensor_open_gpu`. The first
// throws unless the plugin can use that GPU. The second makes a context there, and gives the GPU
// with CUDA's default stream.
using CheckGpu = void(std::uint32_t index);
using OpenGpu = Gpu*(std::uint32_t index);

class GpuBackend : public Backend {
 public:
  GpuBackend(std::vector<DeviceName> devices, OpenGpu* open, Locate locate);

  std::vector<DeviceName> devices() const override { return names_; }
  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  void write_aside(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read_aside(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  void synchronize() override;
  void limit_memory(std::uint64_t size_bytes) override;
  std::unique_ptr<Fence> fence(std::span<const Region> regions) override;
  std::unique_ptr<NodeCollective> node_collective(DeviceId device, std::size_t index,
                                                  std::size_t count) override;

 protected:
  // Opens it on first use, so that a GPU which a session never uses costs nothing.
  Gpu& use(DeviceId device);
  std::uint32_t index_of(DeviceId device) const { return names_.at(std::size_t(device)).index; }

  // Caps all that the backend takes of that GPU, just after it is opened.
  virtual void cap_memory(Gpu& gpu, std::uint32_t index, std::uint64_t size_bytes) = 0;

 private:
  std::vector<DeviceName> names_;
  OpenGpu* open_;
  Locate locate_;
  std::uint64_t cap_bytes_ = 0;
  std::mutex opening_;
  std::vector<std::atomic<Gpu*>> opened_;
};

}  // namespace teletensor
