// A Member is one peer's side of a group. It matches its calls with the other peers' and runs them,
// one at a time in each queue. A call that the peers disagree on fails alone. A lost or late peer
// breaks the group, which fails every call from then on. It does no I/O, reads no clock and never
// throws. It is for one thread at a time, and the callbacks must not call back into it.
#pragma once

#include <deque>
#include <functional>

#include "shared/collective/node_join.h"

namespace teletensor::collective {

// A peer may have this many queues with unfinished calls.
inline constexpr std::size_t kMaxQueues = 1024;

struct Completion {
  std::optional<Error> failure;
  // Whether the outputs may have been partly written.
  bool spoiled = false;
  // With what it has discovered of its outputs.
  Declaration call;
  // For the user to read, or empty.
  std::string notice;
};

struct Request {
  Declaration call;
  // They have the declared sizes, and stay valid until `done`.
  Operands operands;
  // For a call that discovers its outputs: memory for all of its outputs, one after the other.
  std::function<Region(std::uint64_t size_bytes)> allocate;
  std::function<void(Completion)> done;
};

class Member {
 public:
  Member(const Roster& roster, const Nodes& nodes, Rank rank, Backend& backend, Fabric& fabric);
  ~Member();

  void start(Request request);
  // Finishes the calls so far, and then tells the others. `done` is called once they have had all
  // that this peer has sent, or the group has broken.
  void leave(std::function<void()> done);
  // Breaks the group, and tells the others why.
  void fail(const Error& why);

  void receive(const Header& header, std::string_view payload);
  // The link to that peer is down. `how` completes a sentence that starts with its name.
  void lose(Rank peer, std::string_view how);
  // For when a link has room again, and often while `needs_polling`.
  void resume();
  void tick(std::chrono::milliseconds elapsed);

  const std::optional<Error>& failure() const { return failure_; }
  bool has_left() const { return presence_[context_.rank] == Presence::kGone; }
  bool needs_polling() const;

 private:
  static constexpr std::chrono::milliseconds kLongestWaitForTurn = std::chrono::seconds(5);

  enum class Presence : std::uint8_t { kHere, kLeaving, kGone };

  struct QueueKey {
    QueueKind kind;
    Rank other;
    std::uint32_t tag;
    auto operator<=>(const QueueKey&) const = default;
  };

  // Another peer's call, with what it has sent for it that could not be used yet.
  struct Arrival {
    Declaration call;
    std::vector<std::pair<Header, std::string>> held;
    std::size_t held_bytes = 0;
  };

  // It is not declared until the device has finished its earlier work, which may take any time.
  struct Queued : Request {
    std::shared_ptr<Fence> earlier_work;
    // On its device, for as long as it may use the backend's own collective.
    std::shared_ptr<Fence> turn;
    std::string notice;
  };

  struct CallQueue {
    std::deque<Queued> requests;
    // A peer can be one call ahead of this one, but no further.
    std::map<Rank, std::vector<Arrival>> arrivals;
    // Of the first request.
    bool declared = false;
    bool agreed = false;
    bool begun = false;
    bool caught_up = false;  // The runner has had what was held, and now gets data as it comes.
    std::optional<Exchange> exchange;
    std::chrono::milliseconds waited{};
  };

  template <class Action>
  void guarded(Rank culprit, const Action& action);
  void take(const Header& header, std::string_view payload);
  void take_declaration(const QueueKey& key, Rank from, std::string_view payload);
  void take_data(const QueueKey& key, const Header& header, std::string_view payload);
  void take_farewell(Rank from);

  void pump(QueueKey key);
  void pump_all();
  bool step(const QueueKey& key, CallQueue& queue);
  void declare(const QueueKey& key, CallQueue& queue);
  std::optional<Error> decide(CallQueue& queue);
  void offer_node_collective(Queued& request, const std::vector<Region>& regions);
  static void withdraw_offer(Queued& request);
  bool awaits_turn(CallQueue& queue);
  bool begin_exchange(const QueueKey& key, CallQueue& queue);
  bool run(CallQueue& queue);
  void finish(CallQueue& queue, std::optional<Error> failure);

  std::vector<Rank> others_in(const QueueKey& key) const;
  Rank departed_from(const QueueKey& key, const CallQueue& queue) const;
  Error timed_out(const QueueKey& key, CallQueue& queue) const;
  Header header_for(const QueueKey& key) const;
  void tell_all(Header::Kind kind, std::string_view payload);
  void break_off(const Error& why);
  void go_on_leaving();

  RankContext context_;
  std::map<QueueKey, CallQueue> queues_;
  std::size_t busy_queues_ = 0;
  std::vector<std::size_t> arrivals_from_;
  std::vector<Presence> presence_;
  std::size_t departures_ = 0;
  NodeJoin node_join_{context_};
  std::chrono::milliseconds wait_for_turn_ = kLongestWaitForTurn;
  std::optional<Error> failure_;
  std::vector<std::function<void()>> leavers_;
  std::set<Rank> unheard_;  // Those that have not yet answered this peer's farewell.
};

}  // namespace teletensor::collective
