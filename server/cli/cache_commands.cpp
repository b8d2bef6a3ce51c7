#include "server/cli/cache_commands.h"

#include <spdlog/fmt/fmt.h>

#include <set>

#include "server/cache/cache_file.h"
#include "shared/files/safetensors_index.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kLargestFileBytes = CacheFile::kMaxSlots * CacheFile::kSlotBytes;

std::uint64_t capacity_of(const User& user, const Records& records) {
  return limits_in_force(user.name, user.limits, records.defaults).cache_bytes.value_or(0);
}

void skip(std::string_view why) { fmt::print(stderr, "teletensor: skipped: {}\n", why); }

// It follows links, and visits each folder and file once. Returns whether all could be listed.
bool find_files(const fs::path& folder, std::set<fs::path>& seen, std::vector<fs::path>& files) {
  std::error_code failure;
  std::set<fs::path> children;
  for (fs::directory_iterator entry(folder, failure), end; entry != end; entry.increment(failure))
    children.insert(entry->path());
  if (failure) skip(concat("can't list '", printable(folder.native()), "': ", failure.message()));
  bool is_complete = !failure;
  for (const fs::path& child : children) {
    const std::string name = lowercase(child.filename().native());
    // Hugging Face's cache notes there the files that a model lacks, and macOS starts its own with
    // "._".
    if (name == ".no_exist" || name.starts_with("._")) continue;
    const bool is_folder = fs::is_directory(child, failure);
    if (!is_folder && !name.ends_with(".safetensors")) continue;
    const fs::path target = fs::canonical(child, failure);
    if (!failure && !seen.insert(target).second) continue;
    if (is_folder) {
      is_complete &= find_files(child, seen, files);
    } else {
      files.push_back(child);
    }
  }
  return is_complete;
}

// No later file would fit either.
struct NoRoom : Error {
  using Error::Error;
};

// Each tensor is cut as its upload would be.
void add_file(CacheFile& cache, const fs::path& path, const std::string& user) {
  detail::InputFile file(path, "safetensors");
  const detail::SafetensorsIndex index(file, /*as_bytes=*/true);
  std::uint64_t added_bytes = 0;
  std::uint64_t known_bytes = 0;
  for (const detail::SafetensorsIndex::Entry& tensor : index.entries) {
    for (std::uint64_t left = tensor.layout.extent_bytes(); left > 0;) {
      const std::string chunk = file.read(std::min(left, CacheFile::kSlotBytes), "a tensor");
      left -= chunk.size();
      if (chunk.size() < net::kMinCachedBytes) continue;
      const CacheFile::Stored stored = cache.store(chunk);
      if (stored >= CacheFile::Stored::kFull) {
        throw NoRoom(ErrorKind::kFile, "only part of '", printable(path.native()), "' was added: ",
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

bool add_to_cache(const StateFolder& state, const std::string& user,
                  const std::vector<fs::path>& paths) {
  const Records records = state.read();
  const std::uint64_t capacity_bytes = capacity_of(records.user_named(user), records);
  if (capacity_bytes == 0)
    throw Error(ErrorKind::kValue, "the cache of ", user,
                " is off; turn it on with `teletensor invite ", user, " --cache SIZE`");
  CacheFile cache(CacheFile::open(state.cache_path(user)), capacity_bytes);
  bool is_complete = true;
  for (const fs::path& path : paths) {
    std::vector<fs::path> files;
    if (std::error_code failure; fs::is_directory(path, failure)) {
      std::set<fs::path> seen = {fs::canonical(path, failure)};
      is_complete &= find_files(path, seen, files);
    } else {
      files.push_back(path);
    }
    if (files.empty()) {
      skip(concat("there is no .safetensors file in '", printable(path.native()),
                  "'; other formats can't be added"));
      is_complete = false;
    }
    for (const fs::path& file : files) {
      try {
        add_file(cache, file, user);
      } catch (const NoRoom&) {
        throw;
      } catch (const Error& error) {
        skip(error.what());
        is_complete = false;
      }
    }
  }
  return is_complete;
}

void list_caches(const StateFolder& state) {
  constexpr std::string_view kRow = "{:<20} {:>8} {:>10} {:>10}\n";
  const Records records = state.read();
  fmt::print(kRow, "USER", "CHUNKS", "SIZE", "LIMIT");
  for (const User& user : records.users) {
    const fs::path path = state.cache_path(user.name);
    const CacheFile cache(fs::exists(path) ? CacheFile::open(path) : Descriptor(),
                          kLargestFileBytes);
    fmt::print(kRow, user.name, cache.chunks(), format_bytes(cache.size_bytes()),
               format_bytes(capacity_of(user, records)));
  }
}

void clear_caches(const StateFolder& state, const std::optional<std::string>& user) {
  const Records records = state.read();
  for (const User& each : user ? std::vector{records.user_named(*user)} : records.users) {
    const fs::path path = state.cache_path(each.name);
    if (fs::exists(path)) CacheFile(CacheFile::open(path), kLargestFileBytes).clear();
    fs::remove_all(state.kernels_path(each.name));
  }
}

}  // namespace teletensor::server
