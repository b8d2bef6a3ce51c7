#include "server/cache/cache_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <thread>

#include <vector>

#include "server/store/disk_space.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

struct Header {
  std::array<char, 16> magic{'t', 'e', 'l', 'e', 't', 'e', 'n', 's',
                             'o', 'r', ' ', 'c', 'a', 'c', 'h', 'e'};
  std::uint32_t version = 1;
};

constexpr std::uint64_t kTableStart = 4096;
constexpr std::uint64_t kSlotsStart = std::uint64_t{21} << 20;

std::uint64_t start_of(std::uint64_t slot) { return kSlotsStart + (slot * CacheFile::kSlotBytes); }

bool read_at(int file, void* into, std::size_t size_bytes, std::uint64_t position) {
  return std::cmp_equal(pread(file, into, size_bytes, off_t(position)), size_bytes);
}

bool write_at(int file, const void* from, std::size_t size_bytes, std::uint64_t position) {
  return std::cmp_equal(pwrite(file, from, size_bytes, off_t(position)), size_bytes);
}

std::uint64_t length_of(int file) {
  struct stat status{};
  return fstat(file, &status) == 0 ? status.st_size : 0;
}

std::uint64_t now() { return std::chrono::system_clock::now().time_since_epoch() / 1s; }

// Its holder may be a process that is stopped, so it gives up after a while.
class FileLock {
 public:
  explicit FileLock(int file) : file_(file) {
    const auto deadline = std::chrono::steady_clock::now() + 3s;
    for (;; std::this_thread::sleep_for(500us)) {
      held_ = flock(file_, LOCK_EX | LOCK_NB) == 0;
      if (held_ || errno != EWOULDBLOCK || std::chrono::steady_clock::now() > deadline) return;
    }
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() { flock(file_, LOCK_UN); }

  explicit operator bool() const { return held_; }

 private:
  int file_;
  bool held_ = false;
};

}  // namespace

Descriptor CacheFile::open(const std::filesystem::path& path) {
  mkdir(path.parent_path().c_str(), 0700);
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  const Header ours;
  Header found;
  const bool known =
      file && read_at(file.get(), &found, sizeof found, 0) && found.magic == ours.magic;
  if (known && found.version != ours.version) {
    throw Error(ErrorKind::kVersion, "the cache ", printable(path.native()), " has format version ",
                found.version, "; upgrade teletensor, or delete the file");
  }
  if (known ||
      (file && ftruncate(file.get(), 0) == 0 && write_at(file.get(), &ours, sizeof ours, 0)))
    return file;
  throw Error(ErrorKind::kFile, "can't open the cache ", printable(path.native()), ": ",
              describe_errno(errno), "; check its permissions and free space");
}

CacheFile::CacheFile(Descriptor file, std::uint64_t capacity_bytes) : file_(std::move(file)) {
  static_assert(sizeof(Entry) == 40 && kTableStart + (kMaxSlots * sizeof(Entry)) <= kSlotsStart);
  std::vector<Entry> table(std::min(capacity_bytes / kSlotBytes, kMaxSlots));
  if (length_of(file_.get()) > start_of(table.size()))
    std::ignore = ftruncate(file_.get(), off_t(start_of(table.size())));
  std::ignore = pread(file_.get(), table.data(), table.size() * sizeof(Entry), kTableStart);
  const std::uint64_t length = length_of(file_.get());
  std::vector<Victim> taken;
  for (std::uint64_t slot = 0; slot < table.size(); ++slot) {
    const Entry& entry = table[slot];
    if (entry.size_bytes > 0 && start_of(slot) + entry.size_bytes <= length) {
      add_to_index(slot, entry);
      taken.push_back({slot, entry});
    } else {
      victims_.push_back({slot, entry});
    }
  }
  std::ranges::stable_sort(taken, {}, [](const Victim& victim) { return victim.entry.used_at; });
  victims_.insert(victims_.end(), taken.begin(), taken.end());
}

// One past the end of the file is free.
bool CacheFile::read_entry(std::uint64_t slot, Entry& entry) const {
  entry = {};
  return pread(file_.get(), &entry, sizeof entry, off_t(kTableStart + (slot * sizeof entry))) >= 0;
}

bool CacheFile::write_entry(std::uint64_t slot, const Entry& entry) const {
  return write_at(file_.get(), &entry, sizeof entry, kTableStart + (slot * sizeof entry));
}

void CacheFile::add_to_index(std::uint64_t slot, const Entry& entry) {
  slots_[entry.name.digest] = {slot, entry.size_bytes};
  const std::scoped_lock lock(index_mutex_);
  untold_.append(reinterpret_cast<const char*>(&entry.name), sizeof entry.name);
}

std::string CacheFile::take_index() {
  const std::scoped_lock lock(index_mutex_);
  return std::exchange(untold_, {});
}

// It marks the chunk as used. Each use changes the entry, which is how writers know to leave it.
std::optional<std::uint64_t> CacheFile::slot_with(const net::ChunkDigest& digest,
                                                  std::size_t size_bytes) {
  const auto found = slots_.find(digest);
  if (found == slots_.end()) return std::nullopt;
  const std::uint64_t slot = found->second.first;
  Entry entry;
  if (!read_entry(slot, entry) || entry.name.digest != digest || entry.size_bytes != size_bytes) {
    slots_.erase(found);
    return std::nullopt;
  }
  const std::uint64_t used_at = std::max(now(), entry.used_at + 1);
  write_at(file_.get(), &used_at, sizeof used_at,
           kTableStart + (slot * sizeof entry) + offsetof(Entry, used_at));
  return slot;
}

bool CacheFile::load(const net::ChunkDigest& digest, std::span<char> into) {
  std::unique_lock lock(mutex_);
  const std::optional<std::uint64_t> slot = slot_with(digest, into.size());
  lock.unlock();
  if (!slot) return false;
  if (read_at(file_.get(), into.data(), into.size(), start_of(*slot)) &&
      net::digest_of({into.data(), into.size()}) == digest)
    return true;
  lock.lock();
  slots_.erase(digest);
  if (write_entry(*slot, {})) victims_.push_front({*slot, {}});
  return false;
}

CacheFile::Stored CacheFile::store(std::string_view chunk) {
  const Entry added{
      {net::sample_of(chunk), net::digest_of(chunk)}, std::uint32_t(chunk.size()), 0, now()};
  const std::scoped_lock lock(mutex_);
  if (slot_with(added.name.digest, chunk.size())) return Stored::kKnown;
  const FileLock exclusive(file_.get());
  if (!exclusive || usable_disk_bytes(file_) == 0) return Stored::kFailed;
  // Other sessions take slots in the same order, so this also finds what they have stored.
  for (; !victims_.empty(); victims_.pop_front()) {
    const auto [slot, before] = victims_.front();
    Entry entry;
    if (!read_entry(slot, entry)) return Stored::kFailed;
    if (entry.size_bytes > 0 && entry != before) {
      if (!slots_.contains(entry.name.digest)) add_to_index(slot, entry);
      if (entry.name == added.name) return Stored::kKnown;
      continue;
    }
    if (!write_entry(slot, {}) ||
        !write_at(file_.get(), chunk.data(), chunk.size(), start_of(slot)) ||
        !write_entry(slot, added))
      return Stored::kFailed;
    if (entry.size_bytes > 0) slots_.erase(entry.name.digest);
    add_to_index(slot, added);
    victims_.pop_front();
    return Stored::kNew;
  }
  return Stored::kFull;
}

std::size_t CacheFile::chunks() const {
  const std::scoped_lock lock(mutex_);
  return slots_.size();
}

std::uint64_t CacheFile::size_bytes() const {
  const std::scoped_lock lock(mutex_);
  std::uint64_t total = 0;
  for (const auto& [digest, place] : slots_) total += place.second;
  return total;
}

void CacheFile::clear() {
  const std::scoped_lock lock(mutex_);
  const FileLock exclusive(file_.get());
  std::ignore = ftruncate(file_.get(), sizeof(Header));
  slots_.clear();
}

}  // namespace teletensor::server
