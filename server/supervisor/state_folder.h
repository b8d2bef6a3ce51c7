// A StateFolder is what a server keeps on disk: its key, its users, their caches and stores, and
// the address for its links. The folder and its files are private to the account that runs the
// server. Each write replaces a file whole, so `invite` and `revoke` can run beside a server, and a
// crash never leaves half a file.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/settings/limits.h"
#include "shared/base/descriptor.h"
#include "shared/net/crypto.h"
#include "shared/net/endpoint.h"

namespace teletensor::server {

struct User {
  std::string name;
  std::vector<std::string> token_hashes;  // One for each link that was made.
  Limits limits;
  std::vector<std::string> devices;  // Such as "cuda:1". With none, all of the server's.
  std::int64_t expires_at = 0;       // In seconds since 1970, or 0 for never.
};

std::int64_t seconds_since_1970();
inline bool has_passed(std::int64_t time) { return time != 0 && time <= seconds_since_1970(); }

struct Records {
  // The user that holds the token with this hash. Takes as long whichever one matches.
  const User* user_with(std::string_view token_hash) const;

  // Throws if there is none.
  const User& user_named(const std::string& name) const;

  std::vector<User> users;
  // As of the server's last start, for the commands that run beside it.
  std::optional<net::Endpoint> address;
  bool certified = false;
  Limits defaults;
};

// Trims and lower-cases a name, and refuses one that could be mistaken for anything but a name.
std::string parse_user_name(std::string_view text);

class StateFolder {
 public:
  // $XDG_STATE_HOME/teletensor, or ~/.local/state/teletensor.
  static std::filesystem::path default_path();

  // Touches nothing on disk.
  explicit StateFolder(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  // Makes the key on first use.
  net::PrivateKey key() const;
  // Empty if the server has a certificate.
  std::string pin_for_links() const { return read().certified ? "" : key().pin(); }

  std::filesystem::path cache_path(const std::string& user) const {
    return path_ / "cache" / (user + ".chunks");
  }

  // See KernelCaches.
  std::filesystem::path kernels_path(const std::string& user) const {
    return path_ / "kernels" / folder_name(user);
  }

  // See StoreFolder.
  std::filesystem::path store_path(const std::string& user) const {
    return path_ / "stores" / folder_name(user);
  }

  // See GraphCache. It goes when the user's kernels do.
  std::filesystem::path graphs_path(const std::string& user) const {
    return kernels_path(user) / "graphs";
  }

  Records read() const;
  void update(const std::function<void(Records&)>& change) const;

  // Adds the user if need be, and returns a new token. Earlier tokens stay valid, unless they have
  // expired and `change` doesn't renew them.
  std::string invite(const std::string& name, const std::function<void(User&)>& change) const;
  // It also removes the user's caches.
  void revoke(const std::string& name) const;

  // Claims the folder for one server, until the descriptor closes.
  Descriptor claim() const;
  bool is_claimed() const;

  // The socket on which the running server answers its operator. Connecting gives no descriptor if
  // no server runs.
  Descriptor listen_for_operator() const;
  Descriptor connect_as_operator() const;

 private:
  // A user may be called "..".
  static std::string folder_name(const std::string& user) {
    return user.starts_with('.') ? "%2e" + user.substr(1) : user;
  }
  Descriptor open_lock(const char* name) const;
  Descriptor lock_for_writing() const;
  std::optional<std::string> read_file(const char* name) const;
  void replace_file(const char* name, std::string_view content) const;

  std::filesystem::path path_;
};

}  // namespace teletensor::server
