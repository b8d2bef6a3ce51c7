// This does the copies, waits and collectives on one GPU, around a stream that a backend runs its
// ops on.
#pragma once

#include <thread>

#include "shared/backends/gpu/runtime/launch_order.h"
#include "shared/backends/gpu/runtime/staging.h"
#include "shared/backends/gpu_backend.h"

namespace teletensor::gpu {

class RuntimeGpu : public Gpu {
 public:
  // The GPU must be current. With no stream, ops run on its default one.
  RuntimeGpu(int index, Stream own);

  int index() const { return index_; }
  // The one for this thread's ops.
  cudaStream_t stream() const { return is_recording() ? recorded_.get() : stream_; }

  void write(char* to, std::string_view from) override;
  void read(const char* from, std::span<char> into) override;
  void write_unordered(char* to, std::string_view from) override;
  void read_unordered(const char* from, std::span<char> into) override;
  void clear(char* data, std::size_t size_bytes) override;
  void synchronize() override;
  std::unique_ptr<Fence> fence() override;
  std::unique_ptr<Timestamp> timestamp() override;
  std::unique_ptr<NodeCollective> node_collective(std::size_t index, std::size_t count,
                                                  Locate locate) override;
  std::unique_ptr<Readback> read_soon(const char* from, std::size_t size_bytes) override;
  void begin_recording() override;
  std::unique_ptr<Recording> end_recording() override;
  void* recording_stream() const override { return is_recording() ? recorded_.get() : nullptr; }
  void copy(char* to, const char* from, std::size_t size_bytes) override;
  void require_healthy() override;
  void lock_shared() override { BlockingCalls::lock_shared(); }
  void unlock_shared() override { BlockingCalls::unlock_shared(); }

  // After the ops so far.
  Event mark() const;
  // As `copy`, with the GPU current and locked. The ends may not overlap.
  void copy_bytes(char* to, const char* from, std::size_t size_bytes) const;

 private:
  bool is_recording() const { return recording_thread_ == std::this_thread::get_id(); }

  int index_;
  Stream own_;
  cudaStream_t stream_;
  // Other threads go on using `stream_` meanwhile, so a recording has a stream of its own.
  Stream recorded_;
  std::atomic<std::thread::id> recording_thread_;
  Uploader uploader_;
  StagedCopier in_order_;
  StagedCopier unordered_;  // It never has to wait for ops, as the other does.
  PinnedSlots slots_{Readback::kMaxBytes};
};

}  // namespace teletensor::gpu
