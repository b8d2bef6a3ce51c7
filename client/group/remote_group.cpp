#include "client/group/remote_group.h"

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

class RemoteCall final : public OngoingCall {
 public:
  RemoteCall(std::shared_ptr<Connection> connection, std::shared_ptr<Report> report)
      : connection_(std::move(connection)), report_(std::move(report)) {}

  std::optional<Outcome> poll() override {
    return report_ ? connection_->stream().poll(*report_) : Outcome();
  }

  std::optional<Outcome> wait_until(Clock::time_point deadline) override {
    return report_ ? connection_->stream().await(*report_, deadline) : Outcome();
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<Report> report_;
};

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
std::shared_ptr<Report> RemoteGroup::request(bool reported, const Fill& fill) {
  const std::shared_ptr<Connection> connection = connection_.lock();
  if (!connection)
    return reported ? std::make_shared<Report>(Report{0, Outcome{session_gone()}}) : nullptr;
  constexpr unsigned kUsualWords = 64;
  capnp::MallocMessageBuilder message(kUsualWords);
  auto root = message.initRoot<wire::GroupRequest>();
  root.setKey(net::as_data(roster().key));
  root.setRank(rank());
  fill(root);
  const auto words = capnp::messageToFlatArray(message);
  std::shared_ptr<Report> report = reported ? connection->stream().new_report() : nullptr;
  connection->stream().start(net::as_view(words.asBytes()), report.get());
  return report;
}

RemoteGroup::RemoteGroup(const std::shared_ptr<Connection>& connection,
                         std::shared_ptr<const collective::Roster> roster, collective::Rank rank)
    : Group(std::move(roster), rank),
      connection_(connection),
      broken_(connection->stream().new_report()),
      joined_(request(true, [this](wire::GroupRequest::Builder out) {
        auto join = out.initJoin();
        wire::write(join.initRoster(), this->roster());
        join.setBrokenReport(broken_->number);
      })) {}

RemoteGroup::~RemoteGroup() {
  // This is enough for its last frames to arrive, and too little to hold up a program that failed.
  constexpr std::chrono::seconds kFarewellTime(2);
  if (const std::shared_ptr<Connection> connection = connection_.lock(); connection && !left_) {
    connection->linger_for({connection->weak_stream(), start_leaving(),
                            std::chrono::steady_clock::now() + kFarewellTime});
  }
}

std::shared_ptr<Connection> RemoteGroup::live_connection() const {
  if (std::shared_ptr<Connection> connection = connection_.lock()) return connection;
  throw session_gone();
}

void RemoteGroup::wait_until_joined() {
  if (const auto failure = live_connection()->stream().await(*joined_).failure)
    throw Error(*failure);
}

std::shared_ptr<OngoingCall> RemoteGroup::start(GroupCall call) {
  Capture::refuse("a collective", "capture the parts before and after it as two graphs");
  const std::shared_ptr<Connection> connection = live_connection();
  connection->stream().wait_for_credit();
  auto ongoing = std::make_shared<RemoteCall>(connection, submit(call));
  if (call.flushes) connection->stream().flush();
  return ongoing;
}

std::shared_ptr<Report> RemoteGroup::submit(const GroupCall& call) {
  return request(call.reported, [&](wire::GroupRequest::Builder out) {
    auto asked = out.initCall();
    asked.setDeclaration(net::as_data(call.declaration.encode()));
    write_places(asked.initInputs(call.inputs.size()), call.inputs);
    write_places(asked.initOutputs(call.outputs.size()), call.outputs);
    asked.setDiscovered(std::uint32_t(call.discovered));
    asked.setInStream(call.in_stream);
  });
}

std::shared_ptr<Report> RemoteGroup::start_leaving() {
  left_ = true;
  return request(true, [](wire::GroupRequest::Builder out) { out.setLeave(); });
}

// A peer whose session has ended has nothing left to wait for.
void RemoteGroup::leave() {
  const std::shared_ptr<Report> report = start_leaving();
  const std::shared_ptr<Connection> connection = connection_.lock();
  if (connection && !connection->stream().ended()) connection->stream().await(*report);
}

void RemoteGroup::abort(const std::string& why) {
  request(true, [&](wire::GroupRequest::Builder out) { out.setAbort(why); });
}

std::optional<Error> RemoteGroup::failure() const {
  const std::shared_ptr<Connection> connection = connection_.lock();
  if (!connection) return session_gone();
  const std::optional<Outcome> outcome = connection->stream().poll(*broken_);
  return outcome ? outcome->failure : std::nullopt;
}

}  // namespace teletensor::client
