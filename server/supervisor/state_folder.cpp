#include "server/supervisor/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "shared/base/error.h"
#include "shared/files/file.h"
#include "shared/net/link.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormatVersion = 2;
constexpr const char* kKeyFile = "server.key";
constexpr const char* kRecordsFile = "state.json";
constexpr const char* kOperatorSocket = "operator.sock";

Error cannot(std::string_view action, const fs::path& path) {
  const std::string reason = describe_errno(errno);
  return Error(ErrorKind::kRuntime, "can't ", action, " ", printable(path.native()), ": ", reason,
               "; check its permissions and free space, or choose another folder with --state");
}

Error damaged(const fs::path& path, std::string_view why) {
  return Error(ErrorKind::kValue, printable(path.native()), " is damaged: ", printable(why),
               "; restore it from a backup, or delete it and invite every user again");
}

Limits parse_limits(const json& object) {
  Limits limits;
  for (const LimitField& field : kLimitFields) {
    if (object.contains(field.stored_key))
      limits.*field.member = object.at(field.stored_key).get<std::uint64_t>();
  }
  return limits;
}

json to_json(const Limits& limits) {
  json object = json::object();
  for (const LimitField& field : kLimitFields) {
    if (const Limits::Value& value = limits.*field.member) object[field.stored_key] = *value;
  }
  return object;
}

Records parse_records(const json& file) {
  Records records{.certified = file.value("certified", false),
                  .defaults = parse_limits(file.value("defaults", json::object()))};
  if (file.contains("address")) {
    records.address = net::Endpoint::parse(file.at("address").get<std::string>());
  }
  for (const json& entry : file.at("users").get<std::vector<json>>()) {
    User& user = records.users.emplace_back();
    user.name = parse_user_name(entry.at("name").get<std::string>());
    user.limits = parse_limits(entry);
    user.devices = entry.value("devices", std::vector<std::string>());
    user.expires_at = entry.value("expires_at", std::int64_t{0});
    for (const std::string& hex : entry.at("token_sha256").get<std::vector<std::string>>()) {
      const auto hash = from_hex(hex);
      if (!hash) throw Error(ErrorKind::kValue, "a token's hash is not hexadecimal");
      user.token_hashes.push_back(*hash);
    }
  }
  return records;
}

json to_json(const Records& records) {
  json file = {{"version", kFormatVersion},
               {"certified", records.certified},
               {"defaults", to_json(records.defaults)},
               {"users", json::array()}};
  if (records.address) file["address"] = concat(*records.address);
  for (const User& user : records.users) {
    json hashes = json::array();
    for (const std::string& hash : user.token_hashes) hashes.push_back(to_hex(hash));
    json entry = to_json(user.limits);
    entry.update({{"name", user.name},
                  {"token_sha256", hashes},
                  {"devices", user.devices},
                  {"expires_at", user.expires_at}});
    file["users"].push_back(entry);
  }
  return file;
}

// Binds or connects. The address goes through a descriptor of the folder, because a socket's path
// may be only 107 bytes long.
Descriptor operator_socket(const fs::path& folder, int (*attach)(int, const sockaddr*, socklen_t)) {
  const Descriptor directory(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!directory) return {};
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  concat("/proc/self/fd/", directory.get(), "/", kOperatorSocket)
      .copy(address.sun_path, sizeof address.sun_path - 1);
  if (attach(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return {};
  return socket;
}

}  // namespace

const User* Records::user_with(std::string_view token_hash) const {
  const User* found = nullptr;
  for (const User& user : users) {
    for (const std::string& hash : user.token_hashes) {
      if (net::secrets_equal(hash, token_hash)) found = &user;
    }
  }
  return found;
}

const User& Records::user_named(const std::string& name) const {
  const auto found = std::ranges::find(users, name, &User::name);
  if (found != users.end()) return *found;
  throw Error(ErrorKind::kValue, "there is no user ", name,
              "; `teletensor status` lists the users, and --state names the server's folder");
}

std::int64_t seconds_since_1970() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::seconds(1);
}

std::string parse_user_name(std::string_view text) {
  std::string name = lowercase(text);
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("._-@").find(char(c)) != std::string_view::npos;
  };
  if (name.empty() || name.size() > 64 || name.starts_with('-') ||
      !std::ranges::all_of(name, allowed)) {
    // Not quoted, since it may be a link that was pasted by mistake.
    throw Error(ErrorKind::kValue,
                "a user's name must be 1 to 64 ASCII letters, digits or . _ - @, such as ana");
  }
  return name;
}

fs::path StateFolder::default_path() {
  const char* const state = std::getenv("XDG_STATE_HOME");
  if (state != nullptr && fs::path(state).is_absolute()) return fs::path(state) / "teletensor";
  const char* const home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {
    throw Error(ErrorKind::kValue, "HOME is not set; name the state folder with --state");
  }
  return fs::path(home) / ".local/state/teletensor";
}

StateFolder::StateFolder(const fs::path& path) : path_(fs::absolute(path)) {}

Descriptor StateFolder::open_lock(const char* name) const {
  std::error_code error;
  if (fs::create_directories(path_, error)) fs::permissions(path_, fs::perms::owner_all, error);
  if (error) {
    errno = error.value();
    throw cannot("create", path_);
  }
  Descriptor lock(open((path_ / name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock) throw cannot("write in", path_);
  return lock;
}

Descriptor StateFolder::lock_for_writing() const {
  using namespace std::chrono_literals;
  Descriptor lock = open_lock("write.lock");
  const auto deadline = std::chrono::steady_clock::now() + 5s;
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) throw cannot("lock", path_);
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error(ErrorKind::kRuntime, "another teletensor command has been writing to ",
                  printable(path_.native()), " for 5 s; end it and try again");
    }
    std::this_thread::sleep_for(10ms);
  }
  return lock;
}

Descriptor StateFolder::claim() const {
  Descriptor lock = open_lock("serve.lock");
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) throw cannot("lock", path_);
  throw Error(ErrorKind::kRuntime, "another server is already using the state folder ",
              printable(path_.native()), "; stop it, or give this one its own with --state");
}

bool StateFolder::is_claimed() const {
  const Descriptor lock(open((path_ / "serve.lock").c_str(), O_RDONLY | O_CLOEXEC));
  return lock && flock(lock.get(), LOCK_SH | LOCK_NB) != 0;
}

std::optional<std::string> StateFolder::read_file(const char* name) const {
  std::ifstream file(path_ / name, std::ios::binary);
  if (!file && errno == ENOENT) return std::nullopt;
  if (!file) throw cannot("read", path_ / name);
  return concat(file.rdbuf());
}

void StateFolder::replace_file(const char* name, std::string_view content) const {
  detail::Replacement file(path_ / name, /*is_secret=*/true);
  file.write(content);
  file.commit();
}

net::PrivateKey StateFolder::key() const {
  const Descriptor lock = lock_for_writing();
  if (const auto pem = read_file(kKeyFile)) {
    try {
      return net::PrivateKey::from_pem(*pem);
    } catch (const Error& error) {
      throw damaged(path_ / kKeyFile, error.what());
    }
  }
  net::PrivateKey key = net::PrivateKey::generate();
  replace_file(kKeyFile, key.to_pem());
  return key;
}

Records StateFolder::read() const {
  const auto text = read_file(kRecordsFile);
  if (!text) return {};
  int version = 0;
  try {
    const json file = json::parse(*text);
    version = file.at("version");
    if (version == kFormatVersion) return parse_records(file);
  } catch (const std::exception& error) {
    throw damaged(path_ / kRecordsFile, error.what());
  }
  throw Error(ErrorKind::kVersion, printable((path_ / kRecordsFile).native()),
              " has format version ", version, ", but this teletensor reads version ",
              kFormatVersion,
              version > kFormatVersion ? "; upgrade it" : "; restore it from a backup");
}

void StateFolder::update(const std::function<void(Records&)>& change) const {
  const Descriptor lock = lock_for_writing();
  Records records = read();
  change(records);
  replace_file(kRecordsFile, to_json(records).dump(2) + "\n");
}

std::string StateFolder::invite(const std::string& name,
                                const std::function<void(User&)>& change) const {
  std::string token = net::random_bytes(net::kTokenBytes);
  update([&](Records& records) {
    auto user = std::ranges::find(records.users, name, &User::name);
    if (user == records.users.end()) user = records.users.insert(user, User{name});
    change(*user);
    if (has_passed(user->expires_at)) {
      user->token_hashes.clear();
      user->expires_at = 0;
    }
    user->token_hashes.push_back(net::sha256(token));
  });
  return token;
}

void StateFolder::revoke(const std::string& name) const {
  read().user_named(name);  // First, so that a mistyped --state doesn't create a folder.
  update([&](Records& records) {
    std::erase_if(records.users, [&](const User& user) { return user.name == name; });
  });
  unlink(cache_path(name).c_str());
  std::filesystem::remove_all(kernels_path(name));
}

Descriptor StateFolder::listen_for_operator() const {
  unlink((path_ / kOperatorSocket).c_str());
  Descriptor socket = operator_socket(path_, bind);
  if (!socket || chmod((path_ / kOperatorSocket).c_str(), 0600) != 0 ||
      listen(socket.get(), 16) != 0) {
    throw cannot("listen on", path_ / kOperatorSocket);
  }
  return socket;
}

Descriptor StateFolder::connect_as_operator() const {
  Descriptor socket = operator_socket(path_, connect);
  if (!socket && errno != ENOENT && errno != ECONNREFUSED) {
    throw cannot("connect to", path_ / kOperatorSocket);
  }
  return socket;
}

}  // namespace teletensor::server
