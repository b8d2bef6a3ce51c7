// Programs keeps a session's programs, and replays them. It is used by the executor's thread,
// except `passes`.
#pragma once

#include <map>

#include "server/worker/segments.h"

namespace teletensor::server {

class Programs {
 public:
  // While `wants_pause` is set, a replay stops between two passes.
  Programs(const Machinery& parts, OpRunner& runner, const std::atomic<bool>& wants_pause)
      : parts_(parts), runner_(runner), wants_pause_(wants_pause) {}

  // The instructions `program`, `replay` and `drop`.
  void define(const instruction::Program& decoded);
  void replay(const instruction::Replay& decoded);
  void drop(std::uint64_t number);

  // Whether the last replay has stopped so. The same instruction must come next, and goes on.
  bool is_paused() const { return passes_before_pause_ != 0; }
  // Those of all replays so far in which nothing has failed.
  std::uint64_t passes() const { return passes_.load(std::memory_order_relaxed); }

  // Frees their memory. Each program records again when it next runs.
  void drop_recordings();

 private:
  friend class ParkedState;
  class Replay;

  struct Defined {
    Defined(std::string bytes, std::size_t device_count)
        : program(std::move(bytes), device_count), segments(program) {}

    Program program;
    Segments segments;
  };

  Defined& at(std::uint64_t number);
  void bind(Program& program);
  // Null if the backend has none.
  Recorder* recorder_for(DeviceId device);

  Machinery parts_;
  OpRunner& runner_;
  const std::atomic<bool>& wants_pause_;
  std::uint64_t passes_before_pause_ = 0;
  std::atomic<std::uint64_t> passes_ = 0;
  std::map<DeviceId, std::unique_ptr<Recorder>> recorders_;  // They outlive the recordings.
  std::map<std::uint64_t, Defined> defined_;
  std::map<std::uint64_t, std::string> unfinished_;
  std::size_t size_bytes_ = 0;  // Of both.
};

}  // namespace teletensor::server
