// A Program is a sequence of ops that a client has defined once, as `Batch.code` in the schema
// specifies it. This is its checked form, with the point at which each of its own storages is
// freed. It runs nothing.
#pragma once

#include "server/worker/decoder.h"

namespace teletensor::server {

struct Program {
  static constexpr std::size_t kNever = SIZE_MAX;

  // A storage as the program knows it. Slot 0 is the storage of no bytes.
  struct Slot {
    enum class Kind : std::uint8_t { kLocal, kBound, kInput, kOutput };

    Kind kind = Kind::kLocal;
    std::size_t made_in = kNever;  // A step's index, as is the next.
    std::size_t last_use = 0;
    // These two are set if a step makes it.
    DeviceId device{};
    std::uint64_t size_bytes = 0;
  };

  struct Step {
    // Its ids are slots. With no definition it only allocates its one output.
    OpCall call;
    std::optional<std::size_t> generator;
    std::vector<StorageId> frees;  // The local slots that no later step uses.
  };

  struct Binding {
    StorageId slot{};
    StorageId id{};
    std::uint64_t born_at = 0;  // It tells that storage from a later one with the same id.
  };

  // Throws a protocol error for anything that the schema doesn't allow.
  Program(std::string encoded, std::size_t device_count);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const Slot& slot(StorageId id) const { return slots[std::size_t(id)]; }

  std::string bytes;  // The steps refer to these, and to the decoder's signatures.
  Decoder decoder;
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::vector<Binding> bound;
  std::vector<StorageId> inputs;
  std::vector<StorageId> outputs;
  std::vector<std::uint64_t> strides;  // By generator.
};

}  // namespace teletensor::server
