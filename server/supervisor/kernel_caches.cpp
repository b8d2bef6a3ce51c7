#include "server/supervisor/kernel_caches.h"

#include <algorithm>

#include "server/worker/worker.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMaxBytes = std::uint64_t{256} << 20;
constexpr std::uint64_t kLeastFileBytes = 4096;  // So that the number of files is bounded too.

bool is_small_enough(const fs::path& folder) {
  std::uint64_t total_bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error);
       !error && entry != fs::recursive_directory_iterator() && total_bytes <= kMaxBytes;
       entry.increment(error)) {
    std::error_code ignored;
    const std::uint64_t size_bytes =
        entry->is_regular_file(ignored) ? entry->file_size(ignored) : 0;
    total_bytes += std::clamp(size_bytes, kLeastFileBytes, kMaxBytes + 1);
  }
  return !error && total_bytes <= kMaxBytes;
}

}  // namespace

KernelCaches::KernelCaches(const StateFolder& state)
    : state_(state), workers_(state.path() / "workers") {
  std::error_code ignored;
  fs::remove_all(workers_, ignored);
}

fs::path KernelCaches::new_worker_folder() {
  fs::path folder = workers_ / std::to_string(++last_number_);
  std::error_code ignored;
  fs::create_directories(folder / kKernelFolder, ignored);
  return folder;
}

void KernelCaches::lend(const std::string& user, std::size_t slot, const fs::path& folder) const {
  const fs::path kept = state_.kernels_path(user) / std::to_string(slot);
  std::error_code ignored;
  fs::create_directories(kept.parent_path(), ignored);
  if (!fs::exists(kept, ignored)) return;
  fs::remove_all(folder / kKernelFolder, ignored);
  fs::rename(kept, folder / kKernelFolder, ignored);
}

// If the user has been revoked or their caches cleared meanwhile, there is nowhere to put them.
void KernelCaches::take_back(const std::string& user, std::size_t slot,
                             const fs::path& folder) const {
  std::error_code ignored;
  if (!user.empty() && is_small_enough(folder / kKernelFolder))
    fs::rename(folder / kKernelFolder, state_.kernels_path(user) / std::to_string(slot), ignored);
  fs::remove_all(folder, ignored);
}

}  // namespace teletensor::server
