#include "server/cluster/cluster.h"

#include <algorithm>
#include <future>
#include <thread>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kTickInterval = 100ms;
constexpr auto kHandshakeTime = 10s;
constexpr std::size_t kMaxGroups = 256;
constexpr std::size_t kMaxPending = 64;
constexpr std::uint64_t kMaxPendingBytes = std::uint64_t{64} << 10;

// Runs the action, or else ends its request with what it has thrown.
template <class Action>
bool attempt(const Done& done, const Action& action) {
  try {
    action();
    return true;
  } catch (const std::exception&) {
    done({current_error()});
    return false;
  }
}

}  // namespace

// Everything that belongs to the cluster's thread.
class Cluster::Groups final : public PeerNetwork {
 public:
  Groups(const net::PrivateKey& key, Dial dial)
      : tls_(key), pin_(key.pin()), dial_(std::move(dial)) {}

  ~Groups() noexcept override = default;

  net::EventLoop& loop() override { return loop_; }
  const net::TlsContext& tls() override { return tls_; }
  net::Mailbox& mailbox() { return mailbox_; }

  kj::Promise<Dialled> dial(const collective::Entry& peer) override {
    auto pair = kj::newPromiseAndFulfiller<Dialled>();
    const std::uint64_t number = ++last_dial_;
    dials_.emplace(number, kj::mv(pair.fulfiller));
    dial_(number, peer);
    return pair.promise.attach(kj::defer([this, number] { dials_.erase(number); }));
  }

  void dialled(std::uint64_t number, Dialled answer) {
    if (const auto found = dials_.find(number); found != dials_.end())
      found->second->fulfill(std::move(answer));
  }

  void accept(Descriptor socket, std::string already_read) {
    if (!socket || pending_ == kMaxPending) return;
    ++pending_;
    tasks_.add(loop_
                   .within(kHandshakeTime, kj::evalNow([&] {
                             return admit(std::move(socket), std::move(already_read));
                           }))
                   .attach(kj::defer([this] { --pending_; })));
  }

  Mesh& at(const std::string& key) {
    const auto found = by_key_.find(key);
    if (found != by_key_.end()) return *found->second;
    throw Error(ErrorKind::kPeer, "this session is not in that group; form a new one");
  }

  Mesh& open(collective::Roster roster, collective::Rank rank, Backend& backend) {
    if (by_key_.contains(roster.key)) return at(roster.key);
    if (rank >= roster.size() || roster.entries[rank].pin != pin_)
      throw Error(ErrorKind::kValue, "the group's ticket does not list this session as rank ",
                  rank);
    for (const collective::Entry& entry : roster.entries) {
      if (entry.pin == pin_ && std::size_t(entry.device) >= backend.devices().size())
        throw Error(ErrorKind::kValue, "the group's ticket names a device that this session lacks");
    }
    if (std::cmp_greater_equal(
            std::ranges::count_if(by_key_,
                                  [](const auto& group) { return group.second->is_in_use(); }),
            kMaxGroups) ||
        by_key_.size() >= 4 * kMaxGroups) {
      throw Error(ErrorKind::kValue, "a session can be in at most ", kMaxGroups,
                  " groups at a time; finish or destroy some");
    }
    std::string key = roster.key;
    auto mesh = std::make_unique<Mesh>(*this, std::move(roster), pin_, backend);
    if (!std::exchange(ticking_, true)) tasks_.add(tick());
    return *by_key_.emplace(std::move(key), std::move(mesh)).first->second;
  }

 private:
  // A stranger learns nothing from the answer, not even whether the group exists.
  kj::Promise<void> admit(Descriptor socket, std::string already_read) {
    struct Visit {
      kj::Own<net::TlsStream> stream;
      std::string key = std::string(collective::kGroupKeyBytes, '\0');
    };
    auto own = kj::heap<Visit>();
    Visit& visit = *own;
    visit.stream = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop_, std::move(socket)), tls_);
    visit.stream->limit_input(kMaxPendingBytes);
    visit.stream->request_peer_key();
    return visit.stream->accept(std::move(already_read))
        .then([&visit] { return visit.stream->read(visit.key.data(), visit.key.size()); })
        .then([this, &visit]() -> kj::Promise<void> {
          const auto group = by_key_.find(visit.key);
          PeerLink* const link = group == by_key_.end()
                                     ? nullptr
                                     : group->second->link_awaiting(visit.stream->peer_pin());
          if (link == nullptr || visit.stream->peer_pin().empty()) {
            visit.stream->queue({&kNotYet, 1});
            return visit.stream->flush();
          }
          visit.stream->limit_input(std::numeric_limits<std::uint64_t>::max());
          link->adopt(kj::mv(visit.stream));
          return kj::READY_NOW;
        })
        .attach(kj::mv(own));
  }

  // Time is counted in ticks, so that time which this process spent stopped is not included.
  kj::Promise<void> tick() {
    return loop_.after(kTickInterval).then([this]() -> kj::Promise<void> {
      for (const auto& [key, mesh] : by_key_) mesh->tick(kTickInterval);
      std::erase_if(by_key_, [](const auto& group) { return group.second->is_over(); });
      ticking_ = !by_key_.empty();
      return ticking_ ? tick() : kj::READY_NOW;
    });
  }

  net::EventLoop loop_;
  net::Mailbox mailbox_{loop_};
  net::TlsContext tls_;
  std::string pin_;
  Dial dial_;
  std::map<std::uint64_t, kj::Own<kj::PromiseFulfiller<Dialled>>> dials_;
  std::uint64_t last_dial_ = 0;
  std::size_t pending_ = 0;
  std::map<std::string, std::unique_ptr<Mesh>> by_key_;
  bool ticking_ = false;
  net::Tasks tasks_;
};

Cluster::Cluster(const net::PrivateKey& key, Dial dial) {
  std::promise<Groups*> made;
  std::future<Groups*> ready = made.get_future();
  std::thread([&key, &dial, made = std::move(made)]() mutable {
    Groups groups(key, std::move(dial));
    made.set_value(&groups);
    groups.loop().run(kj::Promise<void>(kj::NEVER_DONE));
  }).detach();
  groups_ = ready.get();
}

void Cluster::dialled(std::uint64_t number, Descriptor socket, std::string refusal) {
  groups_->mailbox().post(
      [this, number, socket = std::move(socket), refusal = std::move(refusal)]() mutable {
        groups_->dialled(number, {std::move(socket), std::move(refusal)});
      });
}

void Cluster::accept(Descriptor socket, std::string already_read) {
  groups_->mailbox().post(
      [this, socket = std::move(socket), hello = std::move(already_read)]() mutable {
        groups_->accept(std::move(socket), std::move(hello));
      });
}

void Cluster::join(collective::Roster roster, collective::Rank rank, Backend& backend, Done joined,
                   Done broken) {
  groups_->mailbox().post([this, roster = std::move(roster), rank, &backend,
                           joined = std::move(joined), broken = std::move(broken)]() mutable {
    const Done both = [&](const collective::Completion& refusal) {
      joined(refusal);
      broken(refusal);
    };
    attempt(both,
            [&] { groups_->open(std::move(roster), rank, backend).join(rank, joined, broken); });
  });
}

void Cluster::start(Peer peer, collective::Request request) {
  groups_->mailbox().post([this, peer = std::move(peer), request = std::move(request)]() mutable {
    attempt(request.done, [&] { groups_->at(peer.key).start(peer.rank, request); });
  });
}

void Cluster::leave(Peer peer, Done done) {
  groups_->mailbox().post([this, peer = std::move(peer), done = std::move(done)] {
    attempt(done, [&] { groups_->at(peer.key).leave(peer.rank, done); });
  });
}

void Cluster::abort(Peer peer, std::string why, Done done) {
  groups_->mailbox().post(
      [this, peer = std::move(peer), why = std::move(why), done = std::move(done)] {
        if (attempt(done, [&] { groups_->at(peer.key).abort(peer.rank, why); })) done({});
      });
}

}  // namespace teletensor::server
