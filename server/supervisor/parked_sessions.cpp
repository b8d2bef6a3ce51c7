#include "server/supervisor/parked_sessions.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "shared/files/file.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr std::size_t kMaxParked = 64;  // For each user, as is the next.
constexpr std::size_t kMaxOutcomes = 32;
constexpr const char* kRecord = ".json";
constexpr const char* kSession = ".safetensors";
constexpr const char* kPart = ".part";

json to_json(const ParkedRecord& record) {
  return {{"version", kFormatVersion},
          {"user", record.user},
          {"token_sha256", to_hex(record.token_hash)},
          {"secret_sha256", to_hex(record.secret_hash)},
          {"peer", record.peer},
          {"started_at", record.started_at},
          {"kept_until", record.kept_until},
          {"devices", record.devices},
          {"size_bytes", record.size_bytes},
          {"detached", record.is_detached},
          {"progress", record.progress},
          {"outcome", record.outcome ? json(*record.outcome) : json()}};
}

ParkedRecord read_record(const fs::path& path) {
  const json file = json::parse(std::ifstream(path));
  if (file.at("version") != kFormatVersion)
    throw Error(ErrorKind::kVersion, "its format needs a newer teletensor");
  const auto hash = [&](const char* key) {
    return from_hex(file.at(key).get<std::string>()).value_or("");
  };
  ParkedRecord record{.id = path.stem(),
                      .user = parse_user_name(file.at("user").get<std::string>()),
                      .token_hash = hash("token_sha256"),
                      .secret_hash = hash("secret_sha256"),
                      .peer = file.at("peer"),
                      .started_at = file.at("started_at"),
                      .kept_until = file.at("kept_until"),
                      .devices = file.at("devices"),
                      .size_bytes = file.at("size_bytes"),
                      .is_detached = file.at("detached"),
                      .progress = file.at("progress")};
  if (!file.at("outcome").is_null()) record.outcome = file.at("outcome");
  return record;
}

// Freeing a large file's blocks takes seconds, and happens when its last descriptor closes.
void remove_soon(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (unlink(path.c_str()) == 0) std::thread([last = std::move(file)] {}).detach();
}

}  // namespace

ParkedSessions::ParkedSessions(const StateFolder& state) : folder_(state.path() / "parked") {
  std::error_code ignored;
  for (fs::directory_iterator entry(folder_, ignored), end; entry != end;
       entry.increment(ignored)) {
    const fs::path& path = entry->path();
    if (path.extension() == kPart ||
        (path.extension() == kSession && !fs::exists(path_of(path.stem(), kRecord), ignored)))
      unlink(path.c_str());
    if (path.extension() != kRecord) continue;
    try {
      by_id_[path.stem()] = read_record(path);
    } catch (const std::exception& error) {
      spdlog::warn("can't read the parked session {}, and left it alone: {}",
                   printable(path.native()), printable(error.what()));
      by_id_.erase(path.stem());
    }
  }
}

const ParkedRecord* ParkedSessions::find(const std::string& id) const {
  const auto found = by_id_.find(id);
  return found != by_id_.end() ? &found->second : nullptr;
}

std::uint64_t ParkedSessions::bytes_of_others(const std::string& user,
                                              const std::string& id) const {
  std::uint64_t total_bytes = 0;
  std::size_t count = 0;
  for (const auto& [other, record] : by_id_) {
    if (record.user != user || other == id || record.outcome) continue;
    total_bytes += record.size_bytes;
    ++count;
  }
  if (count < kMaxParked) return total_bytes;
  throw Error(ErrorKind::kFile, "its user has ", kMaxParked, " parked sessions already");
}

Descriptor ParkedSessions::create_part(const std::string& id) const {
  mkdir(folder_.c_str(), 0700);
  Descriptor file(::open(path_of(id, kPart).c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (file) return file;
  throw Error(ErrorKind::kFile, "can't write in ", printable(folder_.native()), ": ",
              describe_errno(errno));
}

void ParkedSessions::remove_part(const std::string& id) const { remove_soon(path_of(id, kPart)); }

void ParkedSessions::keep(ParkedRecord record, bool has_part) {
  const std::string id = record.id;
  mkdir(folder_.c_str(), 0700);
  if (has_part) fs::rename(path_of(id, kPart), path_of(id, kSession));
  if (!record.outcome) record.size_bytes = fs::file_size(path_of(id, kSession));
  // Even if the rest fails, this server can still wake it.
  const ParkedRecord& kept = by_id_[id] = std::move(record);
  detail::Replacement file(path_of(id, kRecord), /*is_secret=*/true);
  file.write(to_json(kept).dump(2, ' ', false, json::error_handler_t::replace) + "\n");
  file.commit();
  if (!kept.outcome) return;
  remove_soon(path_of(id, kSession));
  forget_oldest_outcomes(std::string(kept.user));
}

void ParkedSessions::forget_oldest_outcomes(const std::string& user) {
  std::vector<std::pair<std::int64_t, std::string>> ended;
  for (const auto& [id, record] : by_id_) {
    if (record.user == user && record.outcome) ended.emplace_back(record.kept_until, id);
  }
  std::ranges::sort(ended, std::greater());
  for (std::size_t i = kMaxOutcomes; i < ended.size(); ++i) remove(ended[i].second);
}

Descriptor ParkedSessions::open(const std::string& id) const {
  Descriptor file(::open(path_of(id, kSession).c_str(), O_RDONLY | O_CLOEXEC));
  if (file) return file;
  throw Error(ErrorKind::kFile, "the server can't read its file: ", describe_errno(errno));
}

void ParkedSessions::note_trouble(const std::string& id, const std::string& trouble) {
  if (const auto found = by_id_.find(id); found != by_id_.end()) found->second.trouble = trouble;
}

void ParkedSessions::remove(const std::string& id) {
  remove_part(id);
  if (!by_id_.contains(id)) return;
  unlink(path_of(id, kRecord).c_str());
  remove_soon(path_of(id, kSession));
  by_id_.erase(std::string(id));
}

}  // namespace teletensor::server
