// What a server keeps on disk: its key, its users and the address for its links. The folder and its
// files are private to the account that runs the server. Each write replaces a file whole, so
// `invite` and `revoke` can run beside a server, and a crash never leaves half a file.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shared/base/descriptor.h"
#include "shared/net/crypto.h"
#include "shared/net/endpoint.h"

namespace teletensor::server {

struct User {
  std::string name;
  std::vector<std::string> token_hashes;  // One for each link that was made.
  std::uint64_t memory_limit_bytes = 0;   // 0: the server's default.
};

struct Records {
  // The user that holds the token with this hash. Takes as long whichever one matches.
  const User* user_with(std::string_view token_hash) const;

  std::vector<User> users;
  std::optional<net::Endpoint> address;  // What the server last advertised; none before its start.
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

  Records read() const;
  void update(const std::function<void(Records&)>& change) const;

  // Adds the user if need be, and returns a new token. Earlier tokens stay valid.
  std::string invite(const std::string& name,
                     std::optional<std::uint64_t> memory_limit_bytes) const;
  void revoke(const std::string& name) const;

  // Claims the folder for one server, until the descriptor closes.
  Descriptor claim() const;

  // The socket on which the running server answers its operator. Connecting gives no descriptor if
  // no server runs.
  Descriptor listen_for_operator() const;
  Descriptor connect_as_operator() const;

 private:
  Descriptor open_lock(const char* name) const;
  Descriptor lock_for_writing() const;
  std::optional<std::string> read_file(const char* name) const;
  void replace_file(const char* name, std::string_view content) const;

  std::filesystem::path path_;
};

}  // namespace teletensor::server
