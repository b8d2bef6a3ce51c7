// A schedule is what one peer does in one call: a pure function of the call, the group's layout and
// the peer's rank. It says what happens to each piece of the data. The runner cuts a piece into
// chunks, and takes each chunk through the piece's steps by itself, which is what pipelines them.
#pragma once

#include "shared/collective/declaration.h"

namespace teletensor::collective {

// Acts on the chunk's value, which starts as its part of the input and ends in the output.
struct Step {
  enum class Kind : std::uint8_t {
    kSend,
    kReceive,     // value = theirs
    kReduce,      // value = value + theirs
    kReduceOnto,  // value = theirs + value
    kDivide,      // By the number of peers in all.
  };

  Kind kind = Kind::kSend;
  Rank peer = kNoRank;
};

struct Piece {
  // Names it to the peers that it is sent to.
  std::uint32_t id = 0;
  // Which of the call's inputs and outputs it is in, if any, and where.
  std::optional<std::size_t> input;
  std::optional<std::size_t> output;
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
  std::vector<Step> steps;
};

struct Schedule {
  std::vector<Piece> pieces;
  // How many pieces a peer may have to receive. It is the same for all, who size chunks by it.
  std::uint32_t width = 1;
};

// A call of at most this size is bound by latency, and may send before the others have agreed.
inline constexpr std::uint64_t kSmallBytes = std::uint64_t{64} << 10;

// The call must have its root and outputs. With `has_node_collective`, the schedule leaves out what
// happens within the peer's own node.
Schedule make_schedule(const Declaration& call, const Nodes& nodes, Rank self);

// The peer through which a node takes part in an all-reduce, a reduce or a broadcast.
Rank leader_of(const std::vector<Rank>& node, Rank root);

// The peer through which one peer's share of an all-gather or a reduce-scatter enters or leaves a
// node.
Rank relay_of(const std::vector<Rank>& node, Rank owner);

const std::vector<Rank>& node_of(const Nodes& nodes, Rank rank);

}  // namespace teletensor::collective
