#include "server/cluster/rendezvous.h"

#include "shared/base/error.h"
#include "shared/net/crypto.h"

namespace teletensor::server {
namespace {

using collective::PeerId;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kNoticeTime(10);
constexpr std::size_t kMaxNotices = 1024;
constexpr std::size_t kMaxWaitingPerUser = collective::kMaxPeers;
constexpr std::size_t kMaxNameBytes = 256;

}  // namespace

std::optional<Error> Rendezvous::notice_for(const Name& name, PeerId id) {
  std::erase_if(notices_, [](const auto& entry) { return entry.second.expiry < Clock::now(); });
  const auto found = notices_.find(name);
  if (found == notices_.end()) return std::nullopt;
  Notice& notice = found->second;
  if (notice.told.size() < collective::kMaxPeers && notice.told.insert(id).second)
    return notice.failure;
  notices_.erase(found);
  return std::nullopt;
}

kj::Promise<Rendezvous::Result> Rendezvous::meet(const std::string& user, const std::string& group,
                                                 const collective::Entry& entry,
                                                 const collective::CollectiveConfig& config,
                                                 std::chrono::milliseconds timeout) {
  if (group.size() > kMaxNameBytes)
    throw Error(ErrorKind::kValue, "a group's name can have at most ", kMaxNameBytes, " bytes");
  std::size_t waiting = 0;
  for (const auto& [name, meeting] : meetings_)
    waiting += name.first == user ? meeting.waiting.size() : 0;
  if (waiting == kMaxWaitingPerUser) {
    throw Error(ErrorKind::kValue, "the rendezvous already has ", waiting,
                " of your peers waiting; let their groups form first");
  }
  const Name name(user, group);
  if (std::optional<Error> failure = notice_for(name, entry.id))
    return std::make_shared<const Verdict>(*failure);

  Meeting& meeting = meetings_[name];
  try {
    meeting.assembly.add(entry, config);
  } catch (const Error& error) {
    if (notices_.size() < kMaxNotices) {
      Notice notice{error, {entry.id}, Clock::now() + kNoticeTime};
      for (const auto& [id, fulfiller] : meeting.waiting) notice.told.insert(id);
      notices_.insert_or_assign(name, std::move(notice));
    }
    return conclude(name, error);
  }
  auto pair = kj::newPromiseAndFulfiller<Result>();
  meeting.waiting.emplace(entry.id, kj::mv(pair.fulfiller));
  if (meeting.assembly.complete()) {
    conclude(name, collective::Roster{net::random_bytes(collective::kGroupKeyBytes),
                                      meeting.assembly.entries(), timeout});
    return kj::mv(pair.promise);
  }
  auto late = loop_.after(timeout).then([this, name, timeout]() -> kj::Promise<Result> {
    if (const auto found = meetings_.find(name); found != meetings_.end()) {
      conclude(name, Error(ErrorKind::kPeer, "the group '", printable(name.second),
                           "' did not form within ", format_duration(timeout), ": ",
                           found->second.assembly.describe(),
                           "; see that the rest register, with the same name and rendezvous"));
    }
    return kj::NEVER_DONE;
  });
  // A promise drops what is attached to it last, so by then its fulfiller knows.
  return pair.promise.exclusiveJoin(kj::mv(late)).attach(kj::defer([this, name, id = entry.id] {
    withdraw(name, id);
  }));
}

Rendezvous::Result Rendezvous::conclude(const Name& name, Verdict verdict) {
  Result result = std::make_shared<const Verdict>(std::move(verdict));
  Meeting meeting = std::move(meetings_.extract(name).mapped());
  for (auto& [id, fulfiller] : meeting.waiting) fulfiller->fulfill(Result(result));
  return result;
}

void Rendezvous::withdraw(const Name& name, PeerId id) {
  const auto found = meetings_.find(name);
  if (found == meetings_.end()) return;
  auto& [assembly, waiting] = found->second;
  // The id may by now be another caller's, in a later meeting.
  if (!waiting.contains(id) || waiting.at(id)->isWaiting()) return;
  waiting.erase(id);
  assembly.remove(id);
  if (assembly.empty()) meetings_.erase(found);
}

}  // namespace teletensor::server
