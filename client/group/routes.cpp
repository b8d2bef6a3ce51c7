#include "client/group/routes.h"

namespace teletensor::client {
namespace {

using collective::Operation;
using collective::PeerId;
using collective::Rank;

// A group of two sessions, which they keep for their later copies.
struct Route {
  Route(const std::shared_ptr<Connection>& first, const std::shared_ptr<Connection>& second,
        const std::shared_ptr<const collective::Roster>& roster)
      : ends{{RemoteGroup(first, roster, 0), RemoteGroup(second, roster, 1)}} {}

  std::array<RemoteGroup, 2> ends;
  std::mutex mutex;  // Sends and receives match by their order.
};

std::shared_ptr<Route> route_between(const std::shared_ptr<Connection>& first,
                                     const std::shared_ptr<Connection>& second) {
  struct Routes {
    std::mutex mutex;
    std::map<std::string, std::shared_ptr<Route>> by_pins;
  };
  static Routes& routes = *new Routes;  // Tensors may be moved during exit.
  const std::scoped_lock lock(routes.mutex);
  std::erase_if(routes.by_pins, [](const auto& route) {
    return route.second->ends[0].failure() || route.second->ends[1].failure();
  });
  const std::string pins = first->welcome().worker_pin + second->welcome().worker_pin;
  if (const auto found = routes.by_pins.find(pins); found != routes.by_pins.end())
    return found->second;
  // Both ends of a copy are always issued, so one can be late only by its stream's earlier work.
  const auto roster = std::make_shared<const collective::Roster>(
      collective::Roster{new_group_key(),
                         {entry_for(*first, PeerId{0}, {}), entry_for(*second, PeerId{1}, {})},
                         collective::kLongestTimeout});
  return routes.by_pins[pins] = std::make_shared<Route>(first, second, roster);
}

}  // namespace

void transfer(const std::shared_ptr<Connection>& source, Place from,
              const std::shared_ptr<Connection>& target, Place to, std::uint64_t size_bytes) {
  Capture::refuse("a copy between servers", "make it before the replay");
  source->stream().wait_for_credit();
  target->stream().wait_for_credit();
  const bool forward = source->welcome().worker_pin < target->welcome().worker_pin;
  const auto route = forward ? route_between(source, target) : route_between(target, source);
  const Rank sender = forward ? 0 : 1;
  const Rank receiver = 1 - sender;
  try {
    route->ends[sender].wait_until_joined();
    route->ends[receiver].wait_until_joined();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kPeer) throw;
    throw Error(error.kind(), "can't copy from the server at ", source->link().endpoint,
                " to the one at ", target->link().endpoint,
                ", except by way of the CPU here: ", error.what());
  }
  const Shape count = {std::int64_t(size_bytes)};
  const std::scoped_lock lock(route->mutex);
  // The source loses nothing if the copy fails, so only the target's stream hears of that.
  route->ends[sender].submit(
      {.declaration = {.operation = Operation::kSend, .root = receiver, .inputs = count},
       .inputs = {from}});
  source->stream().flush();
  source->linger_for(
      {target->weak_stream(),
       route->ends[receiver].submit(
           {.declaration = {.operation = Operation::kReceive, .root = sender, .outputs = count},
            .outputs = {to},
            .in_stream = true,
            .reported = true})});
}

}  // namespace teletensor::client
