// A GradientSync reduces replicas' gradients while their backward passes go on. Round k is the k-th
// pass of each replica. Once all have announced what they use, a gradient joins a bucket as soon as
// those who announced it have submitted it, and a bucket leaves when it is full or the round is
// complete. Any thread may use it.
#pragma once

#include <map>

#include "client/cpp/distributed/marks.h"
#include "client/cpp/distributed/team.h"

namespace teletensor::detail {

struct Round {
  struct Gradient {
    std::vector<bool> users;
    std::size_t missing = 0;
    bool in_bucket = false;
    Tensors parts;  // By replica, as are the results.
    std::vector<std::shared_ptr<Awaited>> results;
  };

  struct Bucket {
    std::vector<nn::ParameterId> ids;
    std::uint64_t size_bytes = 0;
  };
  using BucketKey = std::pair<DType, std::vector<bool>>;

  // These three are by replica.
  std::vector<bool> announced;
  std::vector<std::size_t> owed;
  std::vector<std::map<nn::ParameterId, Awaited>>
      unused;  // The results of what it didn't announce.

  std::map<nn::ParameterId, Gradient> gradients;
  std::vector<nn::ParameterId> complete;  // And not yet in a bucket.
  std::map<BucketKey, Bucket> buckets;
  // Resolved once the last bucket has left.
  Awaited sent;
  std::optional<Error> failure;
};

class GradientSync {
 public:
  explicit GradientSync(std::shared_ptr<Team> team);

  const std::shared_ptr<Team>& team() const { return team_; }

  std::shared_ptr<Round> announce(std::size_t replica, const std::vector<nn::ParameterId>& ids);
  std::shared_ptr<Awaited> submit(std::size_t replica, nn::ParameterId id, const Tensor& part);
  // Fails the replica's latest round for all, if it has not submitted all that it announced.
  void conclude(std::size_t replica);
  // Waits for the round, or with none for the replica's latest. Returns the gradients that only the
  // other replicas have announced.
  std::map<nn::ParameterId, Tensor> from_others(std::size_t replica, std::shared_ptr<Round> round);

 private:
  using Gradient = Round::Gradient;
  using Bucket = Round::Bucket;
  using BucketKey = Round::BucketKey;

  void conclude_locked(std::size_t replica);
  void advance(Round& round);
  void add_to_bucket(Round& round, nn::ParameterId id);
  void send(Round& round, const BucketKey& key);
  void fail(Round& round, const Error& why);

  std::shared_ptr<Team> team_;
  std::size_t replicas_;
  // The rounds that some replicas have announced, from the oldest, and how many each has.
  std::deque<std::shared_ptr<Round>> open_;
  std::vector<std::size_t> announced_;
  std::vector<std::shared_ptr<Round>> latest_;
};

// The communication server that has this device, or null.
std::shared_ptr<GradientSync> server_on(const Device& device);

// Throws if there is none.
Replica replica_on(std::string_view op, const Device& device);

// The team of just those devices, which it links if need be.
std::shared_ptr<Team> team_of(const std::vector<Device>& devices, const Device& caller);

}  // namespace teletensor::detail
