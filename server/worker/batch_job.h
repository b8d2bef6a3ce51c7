// A BatchJob is one batch in a worker, from its arrival until the client has its receipt. The
// executor has it while it runs, and the network thread at all other times.
#pragma once

#include <capnp/capability.h>

#include "server/worker/interpreter.h"
#include "shared/net/compression.h"

namespace teletensor::server {

using Submission = capnp::CallContext<wire::Session::SubmitParams, wire::Session::SubmitResults>;

struct BatchJob {
  // A `submit` that has not returned. Cap'n Proto keeps its messages until it does, even if the
  // client cancels it or disconnects.
  struct Call {
    Submission context;
    kj::Own<kj::PromiseFulfiller<void>> done;
  };

  // Refers to the batch's bytes, and throws if it is over a limit.
  void read(wire::Batch::Reader batch, net::Decompressor& decompressor);
  // From now on it has copies of those bytes, and only that much is left to run.
  void keep(Interpreter::Code rest);
  void answer(Call& call) const;

  // For a session that is being parked.
  void write_batch(wire::Batch::Builder out) const;
  void write_receipt(wire::Receipt::Builder out, bool can_borrow = false) const;

  std::uint64_t number = 0;
  // Until it has run: the call that brought it, and one from a later connection.
  std::optional<Call> first;
  std::optional<Call> repeat;
  Interpreter::Code code;
  std::string own_code;
  std::string own_data;
  std::string own_request;
  net::ChunkDigest cached{};
  std::uint32_t cached_length = 0;
  wire::Batch::Wait::Which wait = wire::Batch::Wait::NONE;
  std::string_view request;  // Of an `ask` or `store` wait.
  DeviceId device{};
  StorageId read_storage{};
  std::uint64_t read_offset = 0;
  std::size_t read_length = 0;
  std::optional<std::span<char>> read_into;  // From its start.
  std::uint64_t cost_bytes = 0;
  bool paced = false;

  bool has_begun = false;
  bool has_run = false;
  std::unique_ptr<Fence> fence;
  bool finished = false;
  Interpreter::Status status;
  std::optional<EarlierFailure> failure;  // With no cause if it is the wait's own.
  std::vector<Result> results;
  std::string reply;
  std::string parked_receipt;  // A flat message, in place of all those, if it ran before a parking.
};

}  // namespace teletensor::server
