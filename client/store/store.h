// These are a client's means to its user's store, for the C++ library, the PyTorch device and the
// command. They deal in safetensors headers and bytes, and know nothing of tensors. An object's
// stream must outlive it.
#pragma once

#include "client/connection/stream.h"
#include "shared/store/format.h"

namespace teletensor::client {

// What an entry and a draft have in common.
class StoreFile {
 public:
  StoreFile(const StoreFile&) = delete;
  StoreFile& operator=(const StoreFile&) = delete;
  ~StoreFile() { stream_.release(id_); }

  StorageId id() const { return id_; }
  // Waits. A draft has the checksums of the blocks that it holds.
  store::Front front() const;

 protected:
  StoreFile(Stream& stream, StorageId id) : stream_(stream), id_(id) {}
  // With a first block beyond the last, it gives the start of an entry's header.
  store::Front describe(std::uint64_t first_block, std::string* header = nullptr) const;

  Stream& stream_;
  StorageId id_;
};

// An entry as it was when it was opened. Offsets count from the start of the tensors' bytes.
class StoreEntry : public StoreFile {
 public:
  // Waits, and throws if there is no such entry or if its header is damaged.
  StoreEntry(Stream& stream, DeviceId device, std::string_view name);

  // As JSON.
  const std::string& header() const { return header_; }
  const store::Extent& extent() const { return extent_; }
  std::uint64_t data_bytes() const { return extent_.body_bytes - extent_.header_bytes; }

  // Into a storage on the server. It doesn't wait.
  void load(std::uint64_t offset, StorageId to, std::uint64_t to_offset,
            std::uint64_t size_bytes) const;
  // Across the link.
  void read(std::uint64_t offset, std::span<char> into) const;

 private:
  store::Extent extent_;
  std::string header_;
};

// Nothing here waits. If it is destroyed before `finish`, the store stays as it was.
class StoreDraft : public StoreFile {
 public:
  // `header` is a safetensors file's, which the tensors' bytes must then follow.
  StoreDraft(Stream& stream, std::string_view name, std::string_view header,
             std::uint64_t data_bytes);
  // One that resumes, and to which its caller writes the whole body.
  StoreDraft(Stream& stream, std::string_view name, store::Extent extent);

  void seek(std::uint64_t position) { position_ = position; }
  // The owner is as for an upload.
  void append(std::string_view bytes, std::shared_ptr<void> owner = nullptr);
  void append(StorageId from, std::uint64_t offset, std::uint64_t size_bytes);
  void finish();

 private:
  StoreDraft(Stream& stream, std::string_view name, std::uint64_t data_bytes,
             const std::string& body_header);

  std::uint64_t position_ = 0;
};

struct StoreListing {
  struct Item {
    std::string name;
    std::uint64_t size_bytes = 0;
    std::int64_t saved_at = 0;  // In seconds since 1970.
    bool is_unfinished = false;
  };

  std::vector<Item> items;
  std::uint64_t used_bytes = 0;
  std::uint64_t quota_bytes = 0;
};

// These wait.
StoreListing list_store(Stream& stream);
void remove_from_store(Stream& stream, std::string_view name);

struct HubModel {
  std::string repository;
  std::string revision = "main";
  std::string token;
};
using ShowProgress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

// Returns the name of the model's entry.
std::string pull_to_store(Stream& stream, const HubModel& model, const ShowProgress& show);

}  // namespace teletensor::client
