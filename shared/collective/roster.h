// A Roster says who is in a group, and an Assembly puts one together from its peers' registrations.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "shared/ops/instruction.h"
#include "teletensor/collective_config.h"

namespace teletensor::collective {

// A peer's position in its group's roster.
using Rank = std::uint32_t;
inline constexpr Rank kMaxPeers = 1024;
inline constexpr Rank kNoRank = kMaxPeers;

inline constexpr std::size_t kGroupKeyBytes = 16;
inline constexpr std::chrono::hours kLongestTimeout(24 * 7);

inline constexpr std::string_view kMixingRule =
    "a group's devices are all local or all remote, and all LibTorch's or none";

struct Entry {
  PeerId id{};
  // The same for all the peers of one node: its server's pin, or nothing in the client's process.
  std::string node;
  std::string backend;
  DeviceId device{};
  // How other workers reach the peer's own: HOST:PORT, a TLS server name, and the pin of its key.
  std::string address;
  std::string server_name;
  std::string pin;
};

// A group's ticket. A worker admits a link only from a key that its own copy of this lists.
struct Roster {
  std::string key;
  std::vector<Entry> entries;  // By rank.
  // How long a call waits for a peer that doesn't make it, or for a step of its exchange.
  std::chrono::milliseconds timeout{};
  bool calls_peers_ranks = false;

  Rank size() const { return entries.size(); }
  // "peer 7 (on gpu-box:7447)".
  std::string name(Rank rank) const;
};

// The ranks of each node, in order. A node's first rank is its leader.
using Nodes = std::vector<std::vector<Rank>>;
Nodes nodes_of(const Roster& roster);

// Collects registrations until they make a whole group.
class Assembly {
 public:
  // Throws, and changes nothing, if the peer doesn't fit with those before it.
  void add(const Entry& entry, const CollectiveConfig& config);
  void remove(PeerId id) { by_id_.erase(id); }

  bool empty() const { return by_id_.empty(); }
  bool complete() const;
  // "peers 1 and 2 have registered, on 1 of 2 nodes".
  std::string describe() const;
  // In the order of their ids.
  std::vector<Entry> entries() const;

 private:
  struct Registration {
    Entry entry;
    std::uint32_t num_devices;
    std::optional<std::uint32_t> num_nodes;
  };

  // How many more peers each node needs.
  std::map<std::string, std::uint32_t> vacancies() const;

  std::map<PeerId, Registration> by_id_;
};

// "a", "a and b", "a, b and c", or "a, b, c and 5 more".
std::string enumerate(const std::vector<std::string>& names);

}  // namespace teletensor::collective
