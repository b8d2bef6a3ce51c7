// Ranks is the state of a sharding::Context: its group, and the collectives that sharding makes on
// it.
#pragma once

#include <map>

#include "client/cpp/collective/registration.h"
#include "client/cpp/nn/internals.h"

namespace teletensor::detail {

class Ranks {
 public:
  explicit Ranks(collective::Peer peer);

  // Makes one rank's groups fail together.
  static void bind(const std::vector<Ranks*>& groups);

  const collective::Peer& peer() const { return peer_; }
  std::int64_t rank() const { return rank_; }
  std::int64_t world() const { return world_; }

  // For a new call, and later for its backward pass. It follows from the call's number and from
  // `about`, so ranks that are out of step get an error rather than each other's data.
  CallOptions next_call_options(Sizes about);

  void abandon(const std::string& why) const;

  // Abandons the groups if the action throws.
  template <class Action>
  auto guarded(const Action& action) const {
    try {
      return action();
    } catch (const std::exception& error) {
      abandon(error.what());
      throw;
    }
  }

  // Runs the action, and throws on every rank if it has thrown on any. The group goes on.
  void all_or_none(const std::function<void()>& action) const;

  // A shard that was cut from a value which is still the parameter's, or none.
  std::optional<nn::Parameter> known_shard(const nn::Parameter& parameter) const;
  // The same on all ranks for the same parameter: it follows from the name and the shape, and from
  // how many others with those this context has cut before.
  std::uint32_t key_for(const nn::NamedParameter& unsharded);
  void remember(const nn::Parameter& parameter, const nn::Parameter& shard);

 private:
  struct Cut {
    std::weak_ptr<const TensorState> source;
    std::uint64_t version;
    ModuleAccess::WeakParameter shard;
    std::uint32_t key;
  };

  collective::Peer peer_;
  std::vector<collective::Peer> bound_;  // With its own.
  std::int64_t rank_ = 0;
  std::int64_t world_ = 0;
  bool in_stream_ = false;
  std::uint32_t calls_ = 0;
  std::map<nn::ParameterId, Cut> cuts_;
  std::map<std::uint32_t, std::uint32_t> namesakes_;
  std::size_t cuts_after_tidying_ = 0;
};

// The length of each of the `world` slices.
std::int64_t slice_length(const nn::Slicing& slicing);

// Throws unless a shard's value and slicing fit together.
void check_shard(std::string_view op, std::string_view name, const nn::Parameter& shard);

}  // namespace teletensor::detail
