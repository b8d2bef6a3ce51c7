// A CollectiveConfig says how a group of peers is laid out, and which algorithms its collectives
// use.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>

#include "teletensor/error.h"

namespace teletensor::collective {

// Names a peer, which is one device's place in a group. Ids are unique across the group's nodes,
// and need not be dense.
enum class PeerId : std::uint32_t {};

// Numbered as in the schema. A mean needs floats, and the last three need integers or booleans.
enum class Reduction : std::uint8_t { kSum, kMean, kProduct, kMin, kMax, kAnd, kOr, kXor };

struct TELETENSOR_API Strategy {
  // Numbered as in the schema.
  enum class Kind : std::uint8_t { kCentralized, kTree, kRing, kAuto };
  static constexpr std::array kKindNames = {"Centralized", "Tree", "Ring", "Auto"};
  static constexpr Kind kLastKind = Kind(kKindNames.size() - 1);

  // One peer talks to all the others.
  static constexpr Strategy centralized() { return {Kind::kCentralized}; }
  // Each peer talks to its parent and to that many children.
  static constexpr Strategy tree(std::uint32_t arity) { return {Kind::kTree, arity}; }
  // Each peer sends to the next one only. It is for all-reduce.
  static constexpr Strategy ring() { return {Kind::kRing}; }
  // Chooses for each call, by its size and the number of peers.
  static constexpr Strategy automatic() { return {Kind::kAuto}; }

  // The inverse of printing: "Centralized", "Tree(2)", "Ring" or "Auto", in any case.
  static Strategy parse(std::string_view text);

  bool operator==(const Strategy&) const = default;

  Kind kind = Kind::kAuto;
  std::uint32_t arity = 0;  // Of a tree.
};

// A node is all of a group's peers on one server, or in this process. Local strategies apply within
// a node, and global ones between nodes.
struct TELETENSOR_API CollectiveConfig {
  // The peers on this node.
  std::uint32_t num_devices = 1;
  Strategy local_all_reduce_strategy = Strategy::tree(2);
  Strategy local_reduce_strategy = Strategy::tree(2);
  Strategy local_broadcast_strategy = Strategy::tree(2);
  Strategy global_all_reduce_strategy = Strategy::ring();
  Strategy global_reduce_strategy = Strategy::tree(2);
  Strategy global_broadcast_strategy = Strategy::tree(2);

  // For a group of several nodes. Set all four or none; `configs_for` fills them in.
  std::optional<std::uint32_t> num_nodes;
  // The link of the server where the peers meet. Any server will do.
  std::optional<std::string> global_address;
  // The host and port at which other servers reach this node's.
  std::optional<std::string> node_address;
  std::optional<std::uint16_t> data_service_port;

  // Each returns a changed copy.
  [[nodiscard]] CollectiveConfig with_num_devices(std::uint32_t count) const;
  [[nodiscard]] CollectiveConfig with_local_all_reduce_strategy(Strategy strategy) const;
  [[nodiscard]] CollectiveConfig with_local_reduce_strategy(Strategy strategy) const;
  [[nodiscard]] CollectiveConfig with_local_broadcast_strategy(Strategy strategy) const;
  [[nodiscard]] CollectiveConfig with_global_all_reduce_strategy(Strategy strategy) const;
  [[nodiscard]] CollectiveConfig with_global_reduce_strategy(Strategy strategy) const;
  [[nodiscard]] CollectiveConfig with_global_broadcast_strategy(Strategy strategy) const;
  [[nodiscard]] CollectiveConfig with_num_nodes(std::uint32_t count) const;
  [[nodiscard]] CollectiveConfig with_global_address(std::string link) const;
  [[nodiscard]] CollectiveConfig with_node_address(std::string host) const;
  [[nodiscard]] CollectiveConfig with_data_service_port(std::uint16_t port) const;

  bool is_valid() const;
  // Throws the reason why it is not valid.
  void validate() const;

  // The keys are the fields' names. The text holds the link's token, so keep it as you would that.
  std::string to_toml() const;
  // Keys that are left out keep their defaults. The result is valid.
  static CollectiveConfig from_toml(std::string_view text);

  bool operator==(const CollectiveConfig&) const = default;
};

TELETENSOR_API std::ostream& operator<<(std::ostream& out, PeerId id);
TELETENSOR_API std::ostream& operator<<(std::ostream& out, Reduction reduction);
TELETENSOR_API std::ostream& operator<<(std::ostream& out, Strategy strategy);
// Without the link's token.
TELETENSOR_API std::ostream& operator<<(std::ostream& out, const CollectiveConfig& config);

}  // namespace teletensor::collective
