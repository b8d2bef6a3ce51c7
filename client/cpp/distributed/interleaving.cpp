#include "client/cpp/distributed/interleaving.h"

#include <vector>

namespace teletensor::detail {

void interleave_with_unfinished(std::shared_ptr<InterleavedPass> latest) {
  constexpr std::size_t kMaxUnfinished = 1024;
  thread_local std::vector<std::shared_ptr<InterleavedPass>> unfinished;
  if (unfinished.size() == kMaxUnfinished) unfinished.erase(unfinished.begin());
  unfinished.push_back(std::move(latest));
  for (bool progress = true; progress;) {
    progress = false;
    for (const auto& pass : unfinished) progress |= pass->advance();
    std::erase_if(unfinished, [](const auto& pass) { return pass->is_over(); });
    for (const auto& pass : unfinished) progress = progress || pass->wait();
  }
}

}  // namespace teletensor::detail
