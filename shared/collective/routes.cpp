#include "shared/collective/routes.h"

#include <algorithm>

#include "shared/collective/schedule.h"

namespace teletensor::collective {

Family family_of(Rank self, std::span<const Rank> ranks, Rank root, Strategy strategy, Flow flow) {
  // Places count on from the root, which is at 0.
  const std::size_t count = ranks.size();
  const std::size_t first = std::ranges::find(ranks, root) - ranks.begin();
  const std::size_t place =
      (std::ranges::find(ranks, self) - ranks.begin() + count - first) % count;
  const auto at = [&](std::size_t other) { return ranks[(first + other) % count]; };

  Family family;
  if (strategy.kind == Strategy::Kind::kRing && flow == Flow::kUp) {
    // The sum goes once around and ends at the root, so both flows use each link the same way.
    if (place != 0) family.parent = at(place + 1);
    if (place != 1 && count > 1) family.children.push_back(at(place + count - 1));
    return family;
  }
  const std::size_t arity = strategy.kind == Strategy::Kind::kTree   ? strategy.arity
                            : strategy.kind == Strategy::Kind::kRing ? 1
                                                                     : count;
  if (place != 0) family.parent = at((place - 1) / arity);
  for (std::size_t child = (place * arity) + 1; child <= (place + 1) * arity && child < count;
       ++child)
    family.children.push_back(at(child));
  return family;
}

Strategy resolve(Strategy strategy, std::size_t peers, std::uint64_t size_bytes, bool allow_ring) {
  if (strategy.kind != Strategy::Kind::kAuto) return strategy;
  if (size_bytes <= kSmallBytes) return Strategy::tree(8);
  // A chain's hops are worth it once each peer's share is more than a small call.
  if (size_bytes / peers < kSmallBytes / 2) return Strategy::tree(2);
  if (allow_ring) return Strategy::ring();
  return Strategy::tree(size_bytes / peers < 16 * kSmallBytes ? 2 : 1);
}

}  // namespace teletensor::collective
