#include "server/compiler/graph_cache.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>

#include "shared/files/file.h"
#include "shared/net/crypto.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 30;
constexpr std::string_view kHeading = "teletensor compiled graph 1\n";
constexpr std::size_t kHashBytes = 32;

}  // namespace

GraphCache::GraphCache(fs::path folder, std::uint64_t allowed_bytes)
    : folder_(std::move(folder)), capacity_bytes_(std::min(allowed_bytes, kMaxBytes)) {}

std::optional<Message> GraphCache::find(const std::string& key) const {
  const fs::path path = folder_ / (key + ".graph");
  try {
    detail::InputFile file(path, "a compiled graph");
    if (file.remaining_bytes() > capacity_bytes_ ||
        file.read(kHeading.size(), "its heading") != kHeading)
      return std::nullopt;
    const std::string hash = file.read(kHashBytes, "its hash");
    const std::string bytes = file.read(file.remaining_bytes(), "its content");
    if (net::sha256(bytes) != hash) return std::nullopt;
    std::error_code ignored;
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return decode_message(bytes);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void GraphCache::keep(const std::string& key, const Message& product) const {
  const std::string bytes = encode_message(product);
  const std::string head = concat(kHeading, net::sha256(bytes));
  if (head.size() + bytes.size() > capacity_bytes_) return;
  try {
    make_room(head.size() + bytes.size());
    detail::Replacement file(folder_ / (key + ".graph"), /*is_secret=*/true);
    file.write(head);
    file.write(bytes);
    file.commit();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as when the disk is full
  }
}

void GraphCache::make_room(std::uint64_t size_bytes) const {
  std::vector<std::tuple<fs::file_time_type, std::uint64_t, fs::path>> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    if (entry.path().extension() != ".turn")
      files.emplace_back(entry.last_write_time(), entry.file_size(), entry.path());
  }
  std::ranges::sort(files, std::greater());
  for (const auto& [time, file_bytes, path] : files) {
    size_bytes += file_bytes;
    if (size_bytes > capacity_bytes_) fs::remove(path);
  }
}

Descriptor GraphCache::try_turn(std::uint64_t device) const {
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  const fs::path path = folder_ / concat(device, ".turn");
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (lock && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK) return {};
  throw Error(ErrorKind::kFile, "it can't write in its state folder: ", describe_errno(errno));
}

}  // namespace teletensor::server
