// Where a backend can record work, as in a CUDA graph, a program's runs of steps become segments,
// each of which is one launch. A step that draws random numbers, has values to check or can't be
// recorded runs by itself between them. So a program's results and failures are those of its ops.
//
// A recording has fixed addresses. Those of its own values are in the recorder's memory, which all
// of a session's programs share, since nothing there outlasts a replay. A storage that stays where
// it is, such as a weight, is used in place. Any other is copied in, and back if it is written.
#pragma once

#include "server/worker/op_runner.h"
#include "server/worker/program.h"

namespace teletensor::server {

struct Segment {
  // A storage that exists before the launch, or is the client's afterwards.
  struct Entry {
    StorageId slot{};
    StorageUse use;  // It has no storage.
    const void* address = nullptr;
    std::unique_ptr<Buffer> place;  // Where it is copied to if it is elsewhere, or null.
  };

  // A local slot that it makes and a later step uses.
  struct Exit {
    StorageId slot{};
    std::unique_ptr<Buffer> place;  // Null if it has no bytes.
  };

  std::size_t begin = 0;  // A step's index, as is the next.
  std::size_t end = 0;
  std::vector<Entry> entries;
  std::vector<Exit> exits;
  std::unique_ptr<Recording> recording;
};

// One program's segments, and what has been learned of its steps and storages.
class Segments {
 public:
  explicit Segments(const Program& program);

  // These follow a step that has run by itself, and a pass in which none has failed.
  void note_step(std::size_t step, bool can_be_recorded) { can_record_[step] = can_be_recorded; }
  void note_clean_pass() { is_warm_ = true; }
  // A segment has found that storage at another address.
  void note_move(StorageId slot);

  bool is_due() const;
  // Comes between passes. `slots` has the bound storages and the inputs, all with their memory and
  // on the program's device. It throws only what ends the session.
  void record(Backend& backend, Recorder& recorder, OpRunner::Slots slots);
  void drop();

  std::span<const Segment> all() const { return segments_; }
  std::optional<DeviceId> device() const { return device_; }

 private:
  class Pass;

  bool is_recordable(std::size_t step) const;
  bool stays_in_place(StorageId id) const;

  const Program& program_;
  std::optional<DeviceId> device_;  // Of all its steps, if that is one.
  std::vector<bool> can_record_;    // By step, as is the next.
  std::vector<bool> has_failed_;
  std::vector<std::uint8_t> moves_;  // By slot, up to 2.
  std::vector<Segment> segments_;
  bool is_warm_ = false;
  bool is_recorded_ = false;
  int setbacks_ = 0;
};

}  // namespace teletensor::server
