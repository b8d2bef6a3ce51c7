// A PlanCache keeps what a client has worked out about each signature, so that a repeated op costs
// one lookup.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

namespace teletensor::client {

// Keeps the plans that were used recently, in two generations: when the young one is full it
// replaces the old one. Any thread may use it.
template <class Plan>
class PlanCache {
 public:
  std::shared_ptr<Plan> find(std::string_view key) {
    const std::scoped_lock lock(mutex_);
    if (const auto young = young_.find(key); young != young_.end()) return young->second;
    const auto old = old_.find(key);
    return old == old_.end() ? nullptr : keep(key, old->second);
  }

  void insert(std::string_view key, std::shared_ptr<Plan> plan) {
    const std::scoped_lock lock(mutex_);
    keep(key, std::move(plan));
  }

 private:
  static constexpr std::size_t kGenerationPlans = 8192;
  static constexpr std::size_t kGenerationKeyBytes = std::size_t{8} << 20;

  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Generation = std::unordered_map<std::string, std::shared_ptr<Plan>, Hash, std::equal_to<>>;

  std::shared_ptr<Plan> keep(std::string_view key, std::shared_ptr<Plan> plan) {
    if (young_.size() == kGenerationPlans || young_key_bytes_ > kGenerationKeyBytes) {
      old_ = std::exchange(young_, {});
      young_key_bytes_ = 0;
    }
    young_key_bytes_ += key.size();
    return young_[std::string(key)] = std::move(plan);
  }

  std::mutex mutex_;
  Generation young_;
  Generation old_;
  std::size_t young_key_bytes_ = 0;
};

}  // namespace teletensor::client
