#include "client/cpp/sharding/ranks.h"

#include "client/cpp/devices/remote.h"
#include "client/cpp/ops/checks.h"

namespace teletensor::detail {
namespace {

// A step of FNV-1, which ranks on different machines agree on.
template <class Values>
std::uint32_t mixed(std::uint32_t hash, const Values& values) {
  for (const auto value : values) hash = (hash * 16777619) ^ std::uint32_t(value);
  return hash;
}

}  // namespace

// A session runs its stream in order. If two ranks shared one, the first one's wait could hold up
// the very call that it waits for. So only a rank that is alone there can leave waiting to its
// server; the others wait here.
Ranks::Ranks(collective::Peer peer) : peer_(std::move(peer)), bound_{peer_} {
  const std::shared_ptr<client::Group> group = peer_.state()->group();
  rank_ = group->rank();
  world_ = group->size();
  const std::vector<collective::Entry>& entries = group->roster().entries;
  in_stream_ = peer_.device().kind() == DeviceKind::kRemote &&
               std::ranges::count(entries, entries[rank_].pin, &collective::Entry::pin) == 1 &&
               is_only_device(*Internals::state(peer_.device()));
}

void Ranks::bind(const std::vector<Ranks*>& groups) {
  const bool in_stream = std::ranges::all_of(groups, &Ranks::in_stream_);
  for (Ranks* const group : groups) {
    group->in_stream_ = in_stream;
    group->bound_.clear();
    for (const Ranks* const other : groups) group->bound_.push_back(other->peer_);
  }
}

CallOptions Ranks::next_call_options(Sizes about) { return {in_stream_, mixed(++calls_, about)}; }

std::uint32_t Ranks::key_for(const nn::NamedParameter& unsharded) {
  if (const auto found = cuts_.find(unsharded.parameter.id()); found != cuts_.end())
    return found->second.key;
  const std::vector<unsigned char> name(unsharded.name.begin(), unsharded.name.end());
  const std::uint32_t kind = mixed(mixed(1, name), unsharded.parameter.shape());
  return mixed(kind, std::array{namesakes_[kind]++});
}

void Ranks::abandon(const std::string& why) const {
  const Error abandoned(ErrorKind::kPeer, "this rank has left its group, after: ", why,
                        " (make new contexts to go on)");
  for (const collective::Peer& peer : bound_) {
    if (const std::shared_ptr<client::Group> group = peer.state()->end(abandoned))
      group->abort("gave up: " + why);
  }
}

void Ranks::all_or_none(const std::function<void()>& action) const {
  try {
    action();
  } catch (const std::exception& error) {
    try {
      fail_for_all(peer_, error.what()).wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's own cause says more
    }
    throw;
  }
  collective::barrier(peer_).wait();
}

std::optional<nn::Parameter> Ranks::known_shard(const nn::Parameter& parameter) const {
  const auto found = cuts_.find(parameter.id());
  const TensorState& now = state_of(parameter.value());
  if (found == cuts_.end() || found->second.source.lock().get() != &now ||
      found->second.version != now.storage->version)
    return std::nullopt;
  return ModuleAccess::lock(found->second.shard);
}

void Ranks::remember(const nn::Parameter& parameter, const nn::Parameter& shard) {
  if (cuts_.size() > 2 * cuts_after_tidying_) {
    std::erase_if(cuts_, [](const auto& cut) { return cut.second.source.expired(); });
    cuts_after_tidying_ = cuts_.size();
  }
  const Tensor& value = parameter.value();
  cuts_.insert_or_assign(parameter.id(),
                         Cut{Internals::share(value), state_of(value).storage->version,
                             ModuleAccess::weak(shard), ModuleAccess::shard_key(shard)});
}

std::int64_t slice_length(const nn::Slicing& slicing) {
  return divide_up(count_elements(slicing.shape), slicing.world);
}

void check_shard(std::string_view op, std::string_view name, const nn::Parameter& shard) {
  const std::optional<nn::Slicing>& slicing = shard.slicing();
  if (!slicing) return;
  require(slicing->rank >= 0 && slicing->rank < slicing->world, op, "the shard of ", name,
          " is for rank ", slicing->rank, ", which is not in a world of ", slicing->world);
  require(shard.value().shape() == Shape{slice_length(*slicing)}, op, "the slice of ", name, " is ",
          Described{shard.value()}, ", but ", Listed{slicing->shape}, " among ", slicing->world,
          " ranks makes slices of ", slice_length(*slicing));
}

}  // namespace teletensor::detail
