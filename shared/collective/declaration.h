// A Declaration is what a peer says about its call before any data counts. Each peer sends its
// declaration to all the others, so all reach the same verdict, and a mismatch leaves the group in
// step.
#pragma once

#include <span>

#include "shared/collective/roster.h"
#include "teletensor/dtype.h"

namespace teletensor::collective {

// Numbered as in the schema.
enum class Operation : std::uint8_t {
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
  kSend,
  kReceive,
};

std::ostream& operator<<(std::ostream& out, Operation operation);

// The schema's `GroupRequest.call` says how many inputs and outputs each operation takes.
struct Declaration {
  // Throws a protocol error for bytes that `encode` can't have made.
  static Declaration decode(std::string_view bytes);
  std::string encode() const;

  // Whether it is between two peers, rather than among all.
  bool is_pairwise() const { return operation >= Operation::kSend; }
  // Once agreed, it holds for all of a node's peers or for none.
  bool has_node_collective() const { return !node_device.empty(); }
  bool reduces() const {
    return operation <= Operation::kReduce || operation == Operation::kReduceScatter;
  }
  // Throws if that overflows.
  std::uint64_t item_bytes() const;

  Operation operation = Operation::kBarrier;
  Reduction reduction = Reduction::kSum;
  Strategy local;
  Strategy global;
  // For a send or a receive, the other peer. A broadcast needs none.
  Rank root = kNoRank;
  // A send and a receive match by it. In other calls the peers must agree on it.
  std::uint32_t tag = 0;
  // Inputs and outputs are counted in items of this dtype and shape.
  DType dtype = DType::kU8;
  Shape shape;
  Shape inputs;
  Shape outputs;
  // The outputs are whatever the others send. With no input, so are the dtype and shape.
  bool discovers_outputs = false;
  // The identity of its device, if the backend's own collective can do this call within the node.
  std::string node_device;
  // Whether its many parts lie one after the other in memory, as that collective's all-gather and
  // reduce-scatter need. Once agreed, it holds for all peers or for none.
  bool parts_adjoin = false;
  // Why the peer can't do its part.
  std::optional<Error> failure;
};

// Throws unless the declaration makes sense by itself, for that rank among that many.
void check_form(const Declaration& declaration, Rank rank, Rank peers);

struct Declared {
  Rank rank;
  const Declaration* declaration;
};

// The declaration of `self`, with what it had left open filled in. `all` is in the order of ranks.
// Throws the same error for each of them if they disagree, or if one has failed.
Declaration agree(std::span<const Declared> all, Rank self, const Roster& roster);

}  // namespace teletensor::collective
