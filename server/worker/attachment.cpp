#include "server/worker/attachment.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

// A client that has been silent this long counts as disconnected, and later gets no more
// heartbeats.
constexpr auto kAbsentTime = 10s;
constexpr auto kHeartbeatsTime = 60s;
constexpr auto kAnswerTime = 15min;

}  // namespace

Attachment::Attachment(net::EventLoop& loop, Session& session, Outbox& outbox,
                       BatchQueue::Hooks hooks)
    : loop_(loop),
      session_(session),
      outbox_(outbox),
      batches_(loop, session.interpreter(), session.executor(), outbox, session.cache(),
               std::move(hooks)) {}

// What the client is told when it attaches, and again with each heartbeat.
template <class Builder>
void Attachment::write_news(Builder& out) {
  const SessionConfig& config = session_.config();
  auto ceilings = out.initCeilings(config.devices.size());
  for (unsigned i = 0; i < ceilings.size(); ++i)
    ceilings.set(i, config.quota.ceiling_bytes(DeviceId(i)));
  if (CacheFile* const cache = session_.cache())
    out.setCacheIndex(net::as_data(cache->take_index()));
}

void Attachment::attach(net::RpcConnection& client, wire::Listener::Client listener,
                        wire::Entrance::AttachResults::Builder results) {
  const SessionConfig& config = session_.config();
  results.setSession(connect(client, kj::mv(listener), 0));
  write_devices(results.initDevices(config.devices.size()), config.device_names());
  results.setPeerAddress(config.peer_address);
  results.setPeerName(config.peer_name);
  const std::uint64_t linger = config.limits.linger_seconds.value_or(0);
  const std::uint64_t park = config.limits.park_seconds.value_or(0);
  results.setLingerSeconds(std::min<std::uint64_t>(
      config.outlasts_linger() ? std::max(linger, park) : linger, UINT32_MAX));
  results.setParkSeconds(std::min<std::uint64_t>(park, UINT32_MAX));
  results.setHost(net::host_name());
  results.setClientPort(client.stream().peer_port());
  write_news(results);
}

void Attachment::resume(net::RpcConnection& client, wire::Entrance::ResumeParams::Reader request,
                        wire::Entrance::ResumeResults::Builder results) {
  client_knows_ = true;
  results.setSession(connect(client, request.getListener(), request.getAcknowledged()));
  results.setReceived(batches_.received());
}

wire::Session::Client Attachment::connect(net::RpcConnection& client,
                                          wire::Listener::Client listener,
                                          std::uint64_t acknowledged) {
  client_ = &client;
  timer_.restart();
  outbox_.connect(kj::mv(listener));
  return batches_.connect(client, acknowledged);
}

void Attachment::lose_connection() {
  client_ = nullptr;
  batches_.disconnect();
}

bool Attachment::is_connected() const {
  return client_ != nullptr && timer_.silence() < kAbsentTime;
}

bool Attachment::is_at_rest() const {
  return !batches_.is_busy() && (counted_batches_ == batches_.received() || !is_connected());
}

void Attachment::write(wire::ParkedSession::Builder out) const {
  batches_.write(out, /*has_client=*/!replays_);
  out.setIsDetached(replays_.has_value());
  out.setReplays(replays_.value_or(0));
}

void Attachment::restore(wire::ParkedSession::Reader in) {
  client_knows_ = true;
  if (in.getIsDetached()) replays_ = in.getReplays();
  batches_.restore(in);
}

bool Attachment::has_worked() {
  return std::exchange(counted_batches_, batches_.received()) != batches_.received() ||
         batches_.is_busy();
}

std::optional<std::string> Attachment::tick(std::chrono::seconds elapsed) {
  timer_.tick(elapsed, client_ != nullptr ? std::optional(client_->stream().received_bytes())
                                          : std::nullopt);
  client_knows_ |= batches_.received() > 0;
  const std::chrono::seconds linger(session_.config().limits.linger_seconds.value_or(0));
  if (timer_.silence() >= linger && !replays_ && !session_.config().outlasts_linger())
    return describe_expiry(linger);
  if (!client_knows_ && timer_.silence() >= 2 * kAttachTime)
    return "the client did not finish attaching";
  if (client_ != nullptr && timer_.silence() < kHeartbeatsTime) send_heartbeat();
  return std::nullopt;
}

void Attachment::send_heartbeat() {
  auto request = outbox_.listener().heartbeatRequest();
  write_news(request);
  tasks_.add(loop_.within(
      kAnswerTime,
      request.send().then([this](capnp::Response<wire::Listener::HeartbeatResults> answer) {
        client_knows_ = true;
        batches_.acknowledge(answer.getAcknowledged());
      })));
}

}  // namespace teletensor::server
