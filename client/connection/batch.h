// A stream hands batches to its transport, and gets receipts back. They mirror the schema's `Batch`
// and `Receipt`.
#pragma once

#include <memory>
#include <span>

#include "client/connection/failures.h"
#include "shared/net/chunk_name.h"
#include "shared/ops/instruction.h"
#include "shared/ops/signature.h"

namespace teletensor::client {

class Completion;

struct Batch {
  enum class Wait : std::uint8_t { kNone, kSynchronize, kRead, kAsk, kMemory, kStore };

  std::string_view payload() const { return borrowed.empty() ? data : borrowed; }

  std::uint64_t number = 0;
  std::string code;
  std::string data;
  std::string_view borrowed;  // In place of `data`, a chunk of the caller's own memory.
  // If the server has the payload. It is then sent only if the server asks for it after all.
  std::optional<net::ChunkDigest> cached;
  std::uint32_t cached_bytes = 0;
  Wait wait = Wait::kNone;
  DeviceId device{};
  StorageId read_storage{};
  std::uint64_t read_offset_bytes = 0;
  std::span<char> read_into;
  std::string ask;                         // Or the request to the store.
  std::shared_ptr<Completion> completion;  // If it has a wait.
  bool paced = false;
  std::size_t ops = 0;
  std::uint64_t end_position = 0;
  std::uint64_t cost_bytes = 0;
};

struct Receipt {
  std::optional<Failure> failure;
  std::string_view data;
  std::vector<Result> results;
  std::string_view reply;
  std::uint64_t settled = 0;
  std::vector<Incident> incidents;
};

}  // namespace teletensor::client
