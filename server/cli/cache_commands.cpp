#include "server/cli/cache_commands.h"

#include <spdlog/fmt/fmt.h>

#include "server/cache/cache_file.h"
#include "shared/files/safetensors_index.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kWholeFile = CacheFile::kMaxSlots * CacheFile::kSlotBytes;

std::uint64_t capacity_of(const User& user, const Records& records) {
  return limits_in_force(user.name, user.limits, records.defaults).cache_bytes.value_or(0);
}

std::vector<fs::path> files_at(const fs::path& path) {
  std::error_code failure;
  if (!fs::is_directory(path, failure)) return {path};
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator
           entry(path, fs::directory_options::skip_permission_denied, failure),
       end;
       entry != end; entry.increment(failure)) {
    if (lowercase(entry->path().extension().native()) == ".safetensors")
      files.push_back(entry->path());
  }
  std::ranges::sort(files);
  if (!files.empty()) return files;
  throw Error(ErrorKind::kFile, "there is no .safetensors file in '", printable(path.native()),
              "'; other formats can't be added");
}

// Each tensor is cut as its upload would be.
void add_file(CacheFile& cache, const fs::path& path, const std::string& user) {
  detail::InputFile file(path, "safetensors");
  const detail::SafetensorsIndex index(
      file, kCoreDTypes | DTypes{DType::kC64, DType::kF8E4M3, DType::kF8E5M2});
  std::uint64_t added_bytes = 0;
  std::uint64_t known_bytes = 0;
  for (const detail::SafetensorsIndex::Entry& tensor : index.entries) {
    for (std::uint64_t left = tensor.layout.extent_bytes(); left > 0;) {
      const std::string chunk = file.read(std::min(left, CacheFile::kSlotBytes), "a tensor");
      left -= chunk.size();
      if (chunk.size() < net::kMinCachedBytes) continue;
      const CacheFile::Stored stored = cache.store(chunk);
      if (stored >= CacheFile::Stored::kFull) {
        throw Error(ErrorKind::kFile, "only part of '", printable(path.native()), "' was added: ",
                    stored == CacheFile::Stored::kFull
                        ? concat("the cache is full; enlarge it with `teletensor invite ", user,
                                 " --cache SIZE`")
                        : "the disk is nearly full, or can't be written; free some space");
      }
      (stored == CacheFile::Stored::kNew ? added_bytes : known_bytes) += chunk.size();
    }
  }
  fmt::print("{}: added {} for {}, who had {} of it\n", printable(path.native()),
             format_bytes(added_bytes), user, format_bytes(known_bytes));
}

}  // namespace

void add_to_cache(const StateFolder& state, const std::string& user,
                  const std::vector<fs::path>& paths) {
  const Records records = state.read();
  const std::uint64_t capacity_bytes = capacity_of(records.user_named(user), records);
  if (capacity_bytes == 0)
    throw Error(ErrorKind::kValue, "the cache of ", user,
                " is off; turn it on with `teletensor invite ", user, " --cache SIZE`");
  CacheFile cache(CacheFile::open(state.cache_path(user)), capacity_bytes);
  for (const fs::path& path : paths) {
    for (const fs::path& file : files_at(path)) add_file(cache, file, user);
  }
}

void list_caches(const StateFolder& state) {
  constexpr std::string_view kRow = "{:<20} {:>8} {:>10} {:>10}\n";
  const Records records = state.read();
  fmt::print(kRow, "USER", "CHUNKS", "SIZE", "LIMIT");
  for (const User& user : records.users) {
    const fs::path path = state.cache_path(user.name);
    const CacheFile cache(fs::exists(path) ? CacheFile::open(path) : Descriptor(), kWholeFile);
    fmt::print(kRow, user.name, cache.chunks(), format_bytes(cache.size_bytes()),
               format_bytes(capacity_of(user, records)));
  }
}

void clear_caches(const StateFolder& state, const std::optional<std::string>& user) {
  const Records records = state.read();
  for (const User& each : user ? std::vector{records.user_named(*user)} : records.users) {
    const fs::path path = state.cache_path(each.name);
    if (fs::exists(path)) CacheFile(CacheFile::open(path), kWholeFile).clear();
    fs::remove_all(state.kernels_path(each.name));
  }
}

}  // namespace teletensor::server
