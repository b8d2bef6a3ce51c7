#include "server/store/keeper_client.h"

#include "shared/base/error.h"
#include "shared/collective/wire.h"

namespace teletensor::server {
namespace {

constexpr std::chrono::minutes kAnswerTime(10);

}  // namespace

Packet KeeperClient::ask(const std::function<void(wire::KeeperRequest::Builder)>& fill) {
  std::optional<Packet> answer = exchange(fill);
  if (!answer) {
    socket_ = {};  // The next request gets a new keeper.
    throw Error(ErrorKind::kRuntime,
                "the server's store gives no answer; try again, or see the server's log");
  }
  if (const auto reply = answer->get<wire::KeeperReply>(); reply.hasFailure())
    throw wire::read(reply.getFailure());
  return std::move(*answer);
}

std::optional<Packet> KeeperClient::exchange(
    const std::function<void(wire::KeeperRequest::Builder)>& fill) {
  if (!socket_) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
      return std::nullopt;
    socket_ = Descriptor(ends[0]);
    start_(Descriptor(ends[1]));
  }
  if (!send_packet<wire::KeeperRequest>(socket_.get(), fill)) return std::nullopt;
  const auto deadline = std::chrono::steady_clock::now() + kAnswerTime;
  try {
    while (std::chrono::steady_clock::now() < deadline) {
      if (auto answer = await_packet(socket_.get(), std::chrono::seconds(1))) return answer;
    }
  } catch (const kj::Exception&) {  // NOLINT(bugprone-empty-catch): the keeper has gone
  }
  return std::nullopt;
}

}  // namespace teletensor::server
