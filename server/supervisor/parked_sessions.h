// ParkedSessions keeps the sessions that have no worker, in the folder `parked` of the server's
// state. Those are the parked ones, and the detached ones that have ended, whose outcome their user
// has yet to see.
//
//   ID.json          what the supervisor knows of it. This is format version 1.
//   ID.safetensors   what its worker wrote; see schema/parked.capnp. It takes its name first.
//   ID.part          that, while it is being written
#pragma once

#include <map>

#include "server/supervisor/state_folder.h"

namespace teletensor::server {

struct ParkedRecord {
  std::string id;
  std::string user;
  std::string token_hash;
  std::string secret_hash;
  std::string peer;
  std::int64_t started_at = 0;  // In seconds since 1970, as is the next.
  std::int64_t kept_until = 0;
  std::vector<std::string> devices;  // In the session's order.
  std::uint64_t size_bytes = 0;
  bool is_detached = false;
  std::string progress;
  std::optional<std::string> outcome;  // Once a detached one has ended: its failure, or empty.
  // Why it could not be woken. This is not stored, so the next server tries again.
  std::string trouble;
};

class ParkedSessions {
 public:
  // It removes what a crash has left, and leaves alone what it can't read.
  explicit ParkedSessions(const StateFolder& state);

  const std::map<std::string, ParkedRecord>& by_id() const { return by_id_; }
  const ParkedRecord* find(const std::string& id) const;
  // Of a user's, but for the one with that id. Throws if the user may park no more.
  std::uint64_t bytes_of_others(const std::string& user, const std::string& id) const;

  Descriptor create_part(const std::string& id) const;
  void remove_part(const std::string& id) const;
  // With `has_part` that becomes its file. Otherwise it keeps its old one, unless it has an
  // outcome.
  void keep(ParkedRecord record, bool has_part);
  Descriptor open(const std::string& id) const;
  void note_trouble(const std::string& id, const std::string& trouble);
  void remove(const std::string& id);

 private:
  std::filesystem::path path_of(const std::string& id, const char* extension) const {
    return folder_ / (id + extension);
  }
  void forget_oldest_outcomes(const std::string& user);

  std::filesystem::path folder_;
  std::map<std::string, ParkedRecord> by_id_;
};

}  // namespace teletensor::server
