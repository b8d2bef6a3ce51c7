// Staging copies between pageable host memory and a GPU, through pinned buffers. Any thread may use
// it, with the GPU current.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "shared/backends/gpu/plan/ring.h"
#include "shared/backends/gpu/runtime/handles.h"

namespace teletensor::gpu {

// Writes in the order of a stream, and waits only when its ring is full.
//
// A large piece can't go straight to its place until the ops before it have run, since they may be
// using that memory. So it crosses the bus at once, on a stream of its own, to a second ring on the
// GPU. The ops' stream then has only a copy within the GPU to make.
class Uploader {
 public:
  explicit Uploader(cudaStream_t ops);

  void write(char* to, std::string_view from);

 private:
  std::size_t make_room(std::size_t size_bytes);
  void send(char* to, std::size_t offset_bytes, std::size_t size_bytes);

  cudaStream_t ops_;
  Stream bus_ = make_stream();
  Pinned pinned_;
  Owned<char*, cudaFree> landing_;
  std::mutex mutex_;
  Ring ring_;
  std::deque<Event> consumed_;  // One for each piece in the ring.
};

// Copies on a stream of its own, and returns when the copy is complete. One piece crosses the bus
// while the host copies another.
class StagedCopier {
 public:
  StagedCopier();

  void read(const char* from, std::span<char> into, const Event* after = nullptr);
  void write(char* to, std::string_view from);

 private:
  char* buffer_for(std::size_t offset_bytes) const;

  Stream bus_ = make_stream();
  Pinned pinned_;
  std::mutex mutex_;
};

// Small pieces of pinned memory. Pinning waits for the GPU, so they are made many at a time.
class PinnedSlots {
 public:
  struct Return {
    void operator()(char* slot) const;

    PinnedSlots* owner = nullptr;
  };
  using Slot = std::unique_ptr<char, Return>;

  explicit PinnedSlots(std::size_t slot_bytes) : slot_bytes_(slot_bytes) { add_block(); }

  Slot take();

 private:
  void add_block();

  std::size_t slot_bytes_;
  std::mutex mutex_;
  std::vector<Pinned> blocks_;
  std::vector<char*> free_;
};

}  // namespace teletensor::gpu
