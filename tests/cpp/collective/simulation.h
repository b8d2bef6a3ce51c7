// A group of production members on a simulated network, with seeded delays, narrow links and peers
// that fall silent.
#pragma once

#include <random>

#include "shared/collective/member.h"

namespace teletensor::testing {

using collective::Rank;
using Values = std::vector<std::int32_t>;

// Its memory is either addressable, or opaque like a GPU's. It may have node collectives.
class SimulatedBackend final : public Backend {
 public:
  struct Memory final : Buffer {
    std::vector<char> bytes;
  };

  std::vector<DeviceName> devices() const override { return {{"cpu", 0}}; }
  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override;
  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  std::unique_ptr<Kernel> prepare(const Signature&) override { return nullptr; }
  void synchronize() override {}
  char* host_address(Buffer& buffer) override;
  std::unique_ptr<NodeCollective> node_collective(DeviceId device, std::size_t index,
                                                  std::size_t count) override;

  bool opaque = false;
  bool has_node_collectives = false;
  bool turns_come = true;
  std::optional<DeviceId> cannot_join;
  std::size_t node_calls = 0;

 private:
  class End;
  struct Meeting;

  std::map<std::string, std::shared_ptr<Meeting>, std::less<>> meetings_;
};

struct SimulationOptions {
  std::vector<Rank> node_of;  // By rank.
  std::uint64_t seed = 0;
  bool opaque_memory = false;
  bool node_collectives = false;
  bool turns_come = true;           // Or else another group is always ahead on the devices.
  std::optional<Rank> cannot_join;  // Its node collective fails to start.
};

class Simulation final : private collective::Fabric {
 public:
  static constexpr std::chrono::milliseconds kTimeout{500};

  // One peer's call, on 32-bit values.
  struct Call {
    std::vector<Values> outputs() const;

    std::vector<std::unique_ptr<Buffer>> buffers;
    std::vector<Region> output_regions;
    std::optional<collective::Completion> completion;
  };

  explicit Simulation(const SimulationOptions& options);

  // The peer makes the call after a delay, and after its earlier ones. Its outputs start as -1.
  std::shared_ptr<Call> call(Rank rank, collective::Declaration declaration,
                             const std::vector<Values>& inputs, bool in_place = false);
  // The peer dies once that many more messages have been sent. With `noticed`, the others then see
  // its links close.
  void lose(Rank rank, std::size_t after_messages, bool noticed);
  void leave(Rank rank, const std::function<void()>& done);
  // Until nothing more happens.
  void run();

  Rank size() const { return roster_.size(); }
  std::mt19937_64& random() { return random_; }
  const SimulatedBackend& backend() const { return backend_; }

  // The bytes of chunks in the last run.
  std::vector<std::uint64_t> sent_bytes;
  std::uint64_t crossing_bytes = 0;
  // For how long nothing moved in the last run.
  std::chrono::milliseconds idle{};

 private:
  struct Wire {
    std::uint64_t last_arrival = 0;
    std::size_t in_flight_bytes = 0;
    bool was_full = false;
  };

  struct Event {
    std::uint64_t time;
    std::uint64_t order;
    collective::Header header;
    std::string payload;
    std::function<void()> action;  // In place of a message.

    bool operator<(const Event& other) const {
      return std::tie(time, order) > std::tie(other.time, other.order);
    }
  };

  void send(const collective::Header& header, std::string_view payload) override;
  bool has_room(Rank to) override;
  void post(Event event);
  void later(Rank rank, std::function<void()> action);
  void happen(Event& event);
  void die();

  std::mt19937_64 random_;
  SimulatedBackend backend_;
  collective::Roster roster_;
  collective::Nodes nodes_;
  std::deque<collective::Member> members_;
  std::vector<Wire> wires_;
  std::vector<std::uint64_t> last_call_time_;
  std::size_t capacity_bytes_;
  std::vector<Event> events_;  // A heap.
  std::uint64_t now_ = 0;
  std::uint64_t posted_ = 0;
  Rank acting_ = 0;
  std::size_t unfinished_ = 0;

  Rank victim_ = collective::kNoRank;
  std::size_t messages_to_live_ = 0;
  bool noticed_ = false;
  bool dead_ = false;
};

}  // namespace teletensor::testing
