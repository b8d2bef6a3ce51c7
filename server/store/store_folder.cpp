#include "server/store/store_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "server/store/entry_file.h"
#include "shared/base/settings.h"
#include "shared/net/crypto.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Item = StoreFolder::Item;

constexpr std::string_view kSuffix = ".safetensors";
constexpr std::string_view kDraftPrefix = ".draft-";
constexpr std::string_view kUploadPrefix = ".upload-";
constexpr std::size_t kIdBytes = 8;
constexpr std::size_t kMaxEntries = 10'000;
constexpr std::size_t kNearestNames = 3;
constexpr auto kLockTime = 5min;
constexpr std::chrono::seconds kUploadTime = 7 * 24h;

Error refused_by_disk() {
  return Error(ErrorKind::kFile, "the server's disk says: ", describe_errno(errno),
               "; tell its operator");
}

std::optional<Item> describe(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  Item item{.file = path.filename(),
            .size_bytes = std::uint64_t(status.st_size),
            .saved_at = status.st_mtime};
  std::string_view rest = item.file;
  if (!rest.starts_with('.')) {
    if (!rest.ends_with(kSuffix)) return std::nullopt;
    rest.remove_suffix(kSuffix.size());
  } else {
    item.kind = rest.starts_with(kUploadPrefix) ? Item::Kind::kUpload : Item::Kind::kDraft;
    if (item.kind == Item::Kind::kDraft && !rest.starts_with(kDraftPrefix)) return std::nullopt;
    rest.remove_prefix(std::min(rest.size(), rest.find('-') + 2 + (2 * kIdBytes)));
    item.size_bytes = parse_number(rest.substr(0, rest.find('-'))).value_or(0);
    rest.remove_prefix(rest.find('-') + 1);
  }
  item.name = store::decode_name(rest);
  return item;
}

}  // namespace

std::vector<Item> StoreFolder::list() const {
  std::vector<Item> items;
  std::error_code failure;
  for (fs::directory_iterator file(path_, failure), end; file != end; file.increment(failure)) {
    if (std::optional<Item> item = describe(file->path())) items.push_back(*std::move(item));
  }
  errno = failure.value();
  if (failure && errno != ENOENT) throw refused_by_disk();
  std::ranges::sort(items, {}, [](const Item& item) { return std::tie(item.name, item.kind); });
  return items;
}

fs::path StoreFolder::entry_path(const std::string& name) const {
  return path_ / concat(store::encode_name(name), kSuffix);
}

bool StoreFolder::has(const std::string& name) const {
  return describe(entry_path(name)).has_value();
}

Error StoreFolder::unknown(const std::string& name) const {
  std::vector<std::pair<std::size_t, std::string>> others;
  for (const Item& item : list()) {
    if (item.kind == Item::Kind::kEntry)
      others.emplace_back(edit_distance(name, item.name), item.name);
  }
  if (others.empty())
    return Error(ErrorKind::kValue, "there is no such entry; your store on this server is empty");
  std::ranges::sort(others);
  others.resize(std::min(others.size(), kNearestNames));
  std::string nearest;
  for (const auto& [distance, other] : others)
    nearest += (nearest.empty() ? "" : ", ") + store::in_quotes(other);
  return Error(ErrorKind::kValue, "there is no such entry; the nearest ",
               others.size() == 1 ? "is " : "are ", nearest,
               ", and `teletensor store list` shows them all");
}

Descriptor StoreFolder::open(const std::string& name) const {
  Descriptor file(::open(entry_path(name).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) throw errno == ENOENT ? unknown(name) : refused_by_disk();
  return file;
}

void StoreFolder::remove(const std::string& name) const {
  store::encode_name(name);
  bool is_found = false;
  for (const Item& item : list()) {
    if (item.name != name || item.kind == Item::Kind::kDraft) continue;
    if (unlink((path_ / item.file).c_str()) != 0 && errno != ENOENT) throw refused_by_disk();
    is_found = true;
  }
  if (!is_found) throw unknown(name);
}

// It makes the folder too, and sees that a loss of power can't take that away again.
Descriptor StoreFolder::lock() const {
  for (const fs::path& folder : {path_.parent_path(), path_}) {
    if (mkdir(folder.c_str(), 0700) != 0) continue;
    fsync(Descriptor(::open(folder.parent_path().c_str(), O_RDONLY | O_CLOEXEC)).get());
  }
  Descriptor folder(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const auto deadline = std::chrono::steady_clock::now() + kLockTime;
  while (!folder || flock(folder.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) throw refused_by_disk();
    if (std::chrono::steady_clock::now() > deadline)
      throw Error(ErrorKind::kRuntime, "another of your sessions keeps the store busy; try again");
    std::this_thread::sleep_for(2ms);
  }
  return folder;
}

bool StoreFolder::is_being_written(const Item& draft) const {
  const Descriptor file(::open((path_ / draft.file).c_str(), O_RDONLY | O_CLOEXEC));
  return file && flock(file.get(), LOCK_EX | LOCK_NB) != 0;
}

void StoreFolder::sweep() const {
  if (std::ranges::all_of(list(), [](const Item& item) { return item.kind == Item::Kind::kEntry; }))
    return;
  const Descriptor held = lock();
  for (const Item& item : list()) {
    const bool is_due =
        item.kind == Item::Kind::kDraft ||
        (item.kind == Item::Kind::kUpload && item.saved_at + kUploadTime.count() < time(nullptr));
    if (is_due && !is_being_written(item)) unlink((path_ / item.file).c_str());
  }
}

void StoreFolder::require_quota(const std::string& name, std::uint64_t size_bytes,
                                bool resumes) const {
  if (quota_bytes_ == 0) {
    throw Error(ErrorKind::kUnsupported,
                "your store is off; ask the server's operator for `invite --store SIZE`");
  }
  std::uint64_t used_bytes = 0;
  std::size_t count = 0;
  for (const Item& item : list()) {
    const bool is_replaced = item.name == name && (item.kind == Item::Kind::kEntry ||
                                                   (resumes && item.kind == Item::Kind::kUpload));
    used_bytes += is_replaced ? 0 : item.size_bytes;
    count += is_replaced ? 0 : 1;
  }
  if (count < kMaxEntries && size_bytes <= quota_bytes_ - std::min(used_bytes, quota_bytes_))
    return;
  throw Error(ErrorKind::kRuntime, "it takes ", format_bytes(size_bytes), ", and your other ",
              count, " entries take ", format_bytes(used_bytes), " of your ",
              format_bytes(quota_bytes_),
              count < kMaxEntries ? "" : ", and are as many as a store may have",
              "; use `teletensor store remove`, or ask for a larger --store");
}

StoreFolder::Draft StoreFolder::create(const std::string& name, std::uint64_t size_bytes,
                                       bool resumes) const {
  Draft draft{concat(resumes ? kUploadPrefix : kDraftPrefix, to_hex(net::random_bytes(kIdBytes)),
                     "-", size_bytes, "-", store::encode_name(name))};
  const fs::path path = path_ / draft.file;
  sweep();
  const Descriptor held = lock();
  require_quota(name, size_bytes, resumes);
  std::optional<Item> busy;
  bool is_reserved = false;
  for (const Item& item : list()) {
    if (!resumes || item.name != name || item.kind != Item::Kind::kUpload) continue;
    if (item.size_bytes != size_bytes) {
      unlink((path_ / item.file).c_str());
    } else if (is_being_written(item)) {
      busy = item;
    } else {
      is_reserved = rename((path_ / item.file).c_str(), path.c_str()) == 0;
    }
  }
  draft.descriptor = Descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  try {
    if (!draft.descriptor || flock(draft.descriptor.get(), LOCK_EX | LOCK_NB) != 0)
      throw refused_by_disk();
    if (is_reserved) return draft;
    reserve_disk(draft.descriptor, size_bytes);
  } catch (const Error&) {
    unlink(path.c_str());
    throw;
  }
  if (busy) take_over(*busy, draft);
  return draft;
}

// Its session is most likely that of a client which was killed. But it may still write, so it keeps
// its own file, and loses only the name that it would need to finish.
void StoreFolder::take_over(const Item& upload, const Draft& draft) const {
  constexpr std::size_t kStepBytes = std::size_t{1} << 30;
  const Descriptor from(::open((path_ / upload.file).c_str(), O_RDONLY | O_CLOEXEC));
  unlink((path_ / upload.file).c_str());
  while (copy_file_range(from.get(), nullptr, draft.descriptor.get(), nullptr, kStepBytes, 0) > 0) {
  }
}

void StoreFolder::finish(const std::string& name, const std::string& draft) const {
  // If this is the last hold on the old entry, its blocks are freed after the lock has gone.
  const Descriptor old(::open(entry_path(name).c_str(), O_PATH | O_CLOEXEC));
  const Descriptor folder = lock();
  const std::vector<Item> items = list();
  if (std::ranges::none_of(items, [&](const Item& item) {
        return item.file == draft && item.name == name && item.kind != Item::Kind::kEntry;
      })) {
    throw Error(ErrorKind::kRuntime,
                "it was removed meanwhile, or another upload of that name has taken its place");
  }
  if (rename((path_ / draft).c_str(), entry_path(name).c_str()) != 0 || fsync(folder.get()) != 0)
    throw refused_by_disk();
}

}  // namespace teletensor::server
