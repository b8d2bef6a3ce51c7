// Programs keeps a session's programs, and replays them. It is used by the executor's thread.
#pragma once

#include <map>

#include "server/worker/segments.h"

namespace teletensor::server {

class Programs {
 public:
  Programs(const Machinery& parts, OpRunner& runner) : parts_(parts), runner_(runner) {}

  // The instructions `program`, `replay` and `drop`.
  void define(const instruction::Program& decoded);
  void replay(const instruction::Replay& decoded);
  void drop(std::uint64_t number);

  // Frees their memory. Each program records again when it next runs.
  void drop_recordings();

 private:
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
  std::map<DeviceId, std::unique_ptr<Recorder>> recorders_;  // They outlive the recordings.
  std::map<std::uint64_t, Defined> defined_;
  std::map<std::uint64_t, std::string> unfinished_;
  std::size_t size_bytes_ = 0;  // Of both.
};

}  // namespace teletensor::server
