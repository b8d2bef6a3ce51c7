#include "client/python/device/profiling.h"

#include <set>

namespace teletensor::device {
namespace {

struct Launches {
  static Launches& shared() {
    static auto* const launches = new Launches;
    return *launches;
  }

  struct Entry {
    std::string_view name;
    c10::DeviceIndex device;
  };

  std::mutex mutex;
  // Far above autograd's sequence numbers. No tag is used twice, so what is left on a server from a
  // profile that failed is not mistaken.
  std::uint64_t first_tag = std::uint64_t{1} << 40;
  std::vector<Entry> entries;
  std::set<std::string, std::less<>> names;
};

}  // namespace

void Launch::begin(const Device& device, std::string_view name) {
  if (client::Capture::current() != nullptr) return;
  Launches& launches = Launches::shared();
  std::unique_lock lock(launches.mutex);
  if (launches.entries.size() == kMaxTimings) return;
  auto known = launches.names.find(name);
  if (known == launches.names.end()) known = launches.names.emplace(name).first;
  const std::uint64_t tag = launches.first_tag + launches.entries.size();
  launches.entries.push_back({*known, device.index});
  lock.unlock();
  timed_.emplace(tag, device.id);
  if (at::RecordFunction event(at::RecordScope::FUNCTION); event.isActive())
    event.before("teletensor::launch", std::int64_t(tag));
}

MarkedWait::MarkedWait() {
  if (is_profiling && event_.emplace(at::RecordScope::FUNCTION).isActive())
    event_->before("teletensor::wait");  // NOLINT(bugprone-unchecked-optional-access)
}

void start_profile() {
  Launches& launches = Launches::shared();
  const std::scoped_lock lock(launches.mutex);
  launches.first_tag += std::exchange(launches.entries, {}).size();
  launches.names.clear();
  is_profiling = true;
}

std::vector<TimedWork> finish_profile() {
  is_profiling = false;
  std::vector<Timing> timings;
  for (const auto& session : all_sessions()) {
    if (session->stream().ended()) continue;
    std::ranges::copy(session->stream().take_timings(), std::back_inserter(timings));
  }
  Launches& launches = Launches::shared();
  const std::scoped_lock lock(launches.mutex);
  std::vector<TimedWork> all;
  for (const auto& [tag, start_ns, duration_ns] : timings) {
    if (tag - launches.first_tag >= launches.entries.size()) continue;
    const auto& [name, device] = launches.entries[tag - launches.first_tag];
    all.push_back({tag, name, device, start_ns, duration_ns});
  }
  return all;
}

}  // namespace teletensor::device
