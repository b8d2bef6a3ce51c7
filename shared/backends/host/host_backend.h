// The host backend runs the shared kernels in plain loops, on the calling thread. It needs no
// library, so it is always there. The cpu backend extends it. Any thread may use it.
#pragma once

#include <functional>

#include "shared/backends/backend.h"
#include "shared/kernels/frame.h"
#include "shared/ops/core/table.h"

namespace teletensor::host {

using kernels::Frame;
using kernels::Index;

// Memory that this process can address, and whatever keeps it alive.
struct HostBuffer final : Buffer {
  HostBuffer(void* start, std::shared_ptr<void> keeper)
      : data(static_cast<char*>(start)), owner(std::move(keeper)) {}

  char* data;
  std::shared_ptr<void> owner;
};

// Refers to a function of a range, without owning or allocating.
class RangeTask {
 public:
  template <class Task>
  RangeTask(const Task& task)
      : task_(&task), call_([](const void* erased, Index begin, Index end) {
          (*static_cast<const Task*>(erased))(begin, end);
        }) {}

  void operator()(Index begin, Index end) const { call_(task_, begin, end); }

 private:
  const void* task_;
  void (*call_)(const void*, Index, Index);
};

// Covers [0, count) with ranges. `cost` is roughly how many elements each item touches.
using Divide = void (*)(Index count, Index cost, RangeTask task);

// Runs the shared kernel of an op.
void run_shared_kernel(const ops::CheckedCall& call, const Frame& frame, Divide divide);

// Fills an op's outputs.
using Routine = std::function<void(const Frame&)>;

class HostBackend : public Backend {
 public:
  explicit HostBackend(std::size_t devices = 1) : devices_(devices) {}

  std::vector<DeviceName> devices() const override;
  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override;
  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  std::unique_ptr<Kernel> prepare(const Signature& signature) override;
  void synchronize() override {}
  char* host_address(Buffer& buffer) override { return static_cast<HostBuffer&>(buffer).data; }
  std::unique_ptr<Buffer> borrow(void* data, std::uint64_t size_bytes,
                                 const std::shared_ptr<void>& owner) override;

 protected:
  // `shapes` has everything but addresses and numbers.
  virtual Routine routine_for(const ops::CheckedCall& call, const Frame& shapes);

 private:
  class HostKernel;

  std::size_t devices_;
};

// Aligned for any vector instruction; release it with std::free. Throws if there is none.
void* allocate_aligned(std::uint64_t size_bytes);

}  // namespace teletensor::host
