#include "client/connection/peer.h"

#include <capnp/message.h>
#include <capnp/serialize.h>

#include "shared/collective/wire.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::client {
namespace {

Error session_gone() { return Error(ErrorKind::kSessionEnded, "a peer's session has ended"); }

void write_places(capnp::List<wire::GroupRequest::Place>::Builder out,
                  const std::vector<Place>& places) {
  for (unsigned i = 0; i < out.size(); ++i) {
    out[i].setStorage(std::uint32_t(places[i].storage));
    out[i].setOffset(places[i].offset_bytes);
  }
}

}  // namespace

collective::Entry entry_for(const Connection& connection, collective::PeerId id, DeviceId device) {
  const Welcome& welcome = connection.welcome();
  return {id,
          connection.welcome().server_pin,
          "",
          device,
          welcome.peer_address,
          welcome.peer_name,
          welcome.worker_pin};
}

std::string new_group_key() { return net::random_bytes(collective::kGroupKeyBytes); }

template <class Fill>
std::shared_ptr<Report> Peer::request(bool reported, const Fill& fill) {
  const std::shared_ptr<Connection> connection = connection_.lock();
  if (!connection)
    return reported ? std::make_shared<Report>(Report{0, Outcome{session_gone()}}) : nullptr;
  constexpr unsigned kUsualWords = 64;
  capnp::MallocMessageBuilder message(kUsualWords);
  auto root = message.initRoot<wire::GroupRequest>();
  root.setKey(net::as_data(key_));
  root.setRank(rank_);
  fill(root);
  const auto words = capnp::messageToFlatArray(message);
  std::shared_ptr<Report> report = reported ? connection->stream().new_report() : nullptr;
  connection->stream().start(net::as_view(words.asBytes()), report.get());
  return report;
}

Peer::Peer(const std::shared_ptr<Connection>& connection, const collective::Roster& roster,
           collective::Rank rank)
    : connection_(connection),
      key_(roster.key),
      rank_(rank),
      broken_(connection->stream().new_report()),
      joined_(request(true, [&](wire::GroupRequest::Builder out) {
        auto join = out.initJoin();
        wire::write(join.initRoster(), roster);
        join.setBrokenReport(broken_->number);
      })) {}

Peer::~Peer() {
  // Enough for the last that it sent to arrive, and too little to hold up a program that has
  // failed.
  constexpr std::chrono::seconds kFarewellTime(2);
  if (const std::shared_ptr<Connection> connection = connection_.lock(); connection && !left_)
    connection->linger_for(
        {connection->weak_stream(), leave(), std::chrono::steady_clock::now() + kFarewellTime});
}

void Peer::wait_until_joined() {
  const std::shared_ptr<Connection> connection = connection_.lock();
  if (!connection) throw session_gone();
  if (const auto failure = connection->stream().await(*joined_).failure) throw Error(*failure);
}

std::shared_ptr<Report> Peer::call(const PeerCall& call) {
  return request(call.reported, [&](wire::GroupRequest::Builder out) {
    auto asked = out.initCall();
    asked.setDeclaration(net::as_data(call.declaration.encode()));
    write_places(asked.initInputs(call.inputs.size()), call.inputs);
    write_places(asked.initOutputs(call.outputs.size()), call.outputs);
    asked.setDiscovered(std::uint32_t(call.discovered));
    asked.setInStream(call.in_stream);
  });
}

std::shared_ptr<Report> Peer::leave() {
  left_ = true;
  return request(true, [](wire::GroupRequest::Builder out) { out.setLeave(); });
}

void Peer::abort(const std::string& why) {
  request(true, [&](wire::GroupRequest::Builder out) { out.setAbort(why); });
}

std::optional<Error> Peer::failure() const {
  const std::shared_ptr<Connection> connection = connection_.lock();
  if (!connection) return session_gone();
  const std::optional<Outcome> outcome = connection->stream().poll(*broken_);
  return outcome ? outcome->failure : std::nullopt;
}

}  // namespace teletensor::client
