// A StoreFolder is one user's store on the disk. Several processes may use it at once. NAME below
// is encoded as shared/store/format.h says:
//
//   NAME.safetensors      an entry
//   .draft-ID-SIZE-NAME   one that is being written. Its writer holds an flock on it.
//   .upload-ID-SIZE-NAME  the same, but it is kept for a week if its writer goes
//
// A draft takes its entry's place by a rename, so a crash leaves the old one or the new one.
#pragma once

#include <filesystem>

#include "shared/store/format.h"

namespace teletensor::server {

class StoreFolder {
 public:
  struct Item {
    std::string name;
    std::string file;
    std::uint64_t size_bytes = 0;  // For a draft, what it will take.
    std::int64_t saved_at = 0;     // In seconds since 1970.
    enum class Kind : std::uint8_t { kEntry, kUpload, kDraft } kind = Kind::kEntry;
  };

  struct Draft {
    std::string file;
    Descriptor descriptor;
  };

  // A quota of 0 allows nothing new.
  StoreFolder(std::filesystem::path path, std::uint64_t quota_bytes)
      : path_(std::move(path)), quota_bytes_(quota_bytes) {}

  std::uint64_t quota_bytes() const { return quota_bytes_; }
  // In the order of their names.
  std::vector<Item> list() const;
  bool has(const std::string& name) const;
  Descriptor open(const std::string& name) const;
  void remove(const std::string& name) const;

  // The entry that it is to replace doesn't count against the quota.
  Draft create(const std::string& name, std::uint64_t size_bytes, bool resumes) const;
  void finish(const std::string& name, const std::string& draft) const;
  // Removes the drafts whose writers have gone.
  void sweep() const;

 private:
  Descriptor lock() const;
  std::filesystem::path entry_path(const std::string& name) const;
  Error unknown(const std::string& name) const;
  void require_quota(const std::string& name, std::uint64_t size_bytes, bool resumes) const;
  void take_over(const Item& upload, const Draft& draft) const;
  bool is_being_written(const Item& draft) const;

  std::filesystem::path path_;
  std::uint64_t quota_bytes_;
};

}  // namespace teletensor::server
