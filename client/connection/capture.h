// While a thread has a Capture, the ops and allocations that it gives to a Stream are written into
// a program instead of being run, and whatever needs their results is refused. A storage that is
// made meanwhile has an id, but no memory until the capture ends. The capture belongs to the first
// stream that the thread uses, whose lock then guards it.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>

#include "client/connection/encoder.h"

namespace teletensor::client {

class Stream;

// A program that a server has, as its client knows it. The stream's lock guards it.
struct Program {
  std::uint64_t number = 0;
  std::size_t size_bytes = 0;
  std::uint64_t ops = 0;
  // Each storage that it is bound to, with the first op that uses it.
  std::unordered_map<StorageId, std::string> bound;
  std::optional<Error> fault;  // Why it can't run.
};

class Capture {
 public:
  // It says where the thread is in the user's source, for messages. It may be null.
  using Locate = std::string (*)();

  // Begins it, on this thread. If it is destroyed before it has ended, its program is dropped.
  explicit Capture(Locate locate = nullptr);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  static Capture* current() { return current_; }
  // Throws if this thread has a capture. No stream's lock may be held.
  static void refuse(std::string_view what, std::string_view remedy) {
    if (current_ != nullptr) current_->fail(what, remedy);
  }

  // Null until the thread has used one.
  Stream* stream() const { return stream_; }
  // It is never the same for two captures, nor as a stream's count of failures.
  std::uint64_t serial() const { return serial_; }

  // A storage that each replay names anew. These come before any op.
  void add_input(StorageId id);
  // A storage that each replay makes anew. False if the capture has not made it.
  bool add_output(StorageId id);
  // The next op's seed is an offset from the state of that generator.
  void draw_from(std::size_t generator) { draws_[steps_] = generator; }
  // What each generator's state grows by from one pass to the next.
  std::vector<std::uint64_t> strides;

  bool writes(StorageId input) const { return written_.contains(input); }
  // The first thing that it has refused. Its program then lacks that, and should not run.
  const std::optional<std::string>& refusal() const { return refusal_; }
  // One line for each op.
  std::string describe() const;

  // Defines the program on the server, and never blocks. It is null if nothing was captured. Its
  // stream must outlive it.
  std::shared_ptr<Program> end();

 private:
  friend class ProgramTable;
  friend class Stream;

  // A storage that it has made, and that the client has not freed.
  struct Made {
    DeviceId device{};
    std::uint64_t size_bytes = 0;
  };

  [[noreturn]] void fail(std::string_view what, std::string_view remedy);
  void put_allocation(StorageId id, DeviceId device, std::uint64_t size_bytes);
  // Returns the storages that it has just become bound to.
  std::vector<StorageId> put_call(const EncodedSignature& signature, const Operands& operands,
                                  std::span<const StorageId> outputs);
  std::string encode();

  struct Known {
    EncodedSignature encoded;
    Signature signature;
  };

  static inline thread_local Capture* current_ = nullptr;  // NOLINT(readability-identifier-naming)

  Locate locate_;
  std::uint64_t serial_;
  Stream* stream_ = nullptr;
  std::unique_ptr<Program> program_ = std::make_unique<Program>();
  Encoder encoder_;  // Its ids are slots.
  std::map<std::string, Known, std::less<>> signatures_;
  std::vector<const Known*> calls_;
  std::unordered_map<StorageId, StorageId> slots_;  // By id.
  std::map<StorageId, Made> made_;
  std::set<StorageId> written_;
  std::vector<StorageId> inputs_;  // Slots, as are the next.
  std::vector<StorageId> outputs_;
  std::map<std::uint64_t, std::size_t> draws_;  // By step.
  std::uint64_t steps_ = 0;
  double guessed_seconds_ = 0;
  bool is_too_large_ = false;  // For the table of its signatures.
  std::optional<std::string> refusal_;
};

}  // namespace teletensor::client
