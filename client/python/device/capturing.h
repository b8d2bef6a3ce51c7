// This is a thread's capture as the PyTorch device sees it. Beside the ops, it keeps what the
// client must do at each replay: advance the random generators, and upload pinned tensors again.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "client/python/device/devices.h"

namespace teletensor::device {

// A program on a server, with the client's part of running it. Any thread may use it.
class Captured {
 public:
  Captured() = default;
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured();

  bool is_empty() const { return !program_; }
  // As in Stream, and it throws an Error. A caller with outputs takes them, and then calls
  // `finish_call`.
  void replay(std::uint64_t times, std::span<const StorageId> inputs = {},
              std::span<StorageId> outputs = {}) const;

 private:
  friend class Capturing;

  struct Drawing {
    at::Generator generator;
    std::uint64_t draws = 0;  // In one pass.
  };

  struct Upload {
    c10::weak_intrusive_ptr<c10::StorageImpl> pinned;
    Layout layout;
    std::int64_t offset;
    at::Tensor staged;  // The program copies from this.
    std::string place;  // In the user's source.
  };

  std::shared_ptr<Device> device_;  // Any of the session's. It outlives the program.
  std::shared_ptr<client::Program> program_;
  std::vector<Drawing> drawings_;
  std::vector<Upload> uploads_;
};

class Capturing {
 public:
  // A thread has one at a time. `begin` throws an Error otherwise.
  static Capturing& begin();
  static Capturing* current();
  // The generators are then as they were at the beginning. If the program can't run, it throws why.
  static std::unique_ptr<Captured> end();
  static void abandon();

  client::Capture& capture() { return capture_; }
  // As `next_seed`, for the op that is captured next.
  std::uint64_t next_seed(const at::Generator& generator);
  void upload(const at::Tensor& to, const at::Tensor& from);

 private:
  Capturing();
  void rewind_generators();

  struct Start {
    std::uint64_t seed;
    std::uint64_t draws;
  };

  std::vector<std::shared_ptr<Device>> devices_ = all_devices();  // They outlive the capture.
  client::Capture capture_;
  std::unique_ptr<Captured> captured_ = std::make_unique<Captured>();
  std::vector<Start> starts_;  // As the drawings.
};

}  // namespace teletensor::device
