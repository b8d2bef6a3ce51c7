// The Filler puts a session's weights in its user's cache, off the path of their upload. A thread
// of the lowest priority reads them back from their storages. Only what would change or free one of
// those first has to wait. It is used by the executor's thread, except `is_idle`.
//
// Weights are told from batches of data by what they do to the session. An upload counts as weights
// if it takes the live uploaded tensors to a new high, or if it follows one that did, with no
// readback and hardly an op between. A training loop's batches do neither, after the first.
#pragma once

#include <condition_variable>
#include <thread>

#include "server/cache/cache_file.h"
#include "server/worker/storage_table.h"

namespace teletensor::server {

class CacheFiller {
 public:
  // With no cache it does nothing.
  CacheFiller(Backend& backend, CacheFile* cache) : backend_(backend), cache_(cache) {}
  ~CacheFiller();

  // After the bytes are written. `ops` counts the session's so far.
  void note_upload(Storage& storage, std::uint64_t offset_bytes, std::size_t size_bytes,
                   bool is_cached, std::uint64_t ops);
  void note_readback() { loading_ = false; }

  // Before the storage changes, from that byte on.
  void before_change(Storage& storage, std::uint64_t offset_bytes) {
    if (offset_bytes < storage.uncached_end_bytes) finish(storage);
  }
  void before_free(Storage& storage);

  bool is_idle() const { return unfinished_ == 0; }

 private:
  void finish(Storage& storage);
  void work();
  void save(const Region& chunk, std::unique_lock<std::mutex>& lock, bool in_background);

  Backend& backend_;
  CacheFile* cache_;

  std::uint64_t uploaded_bytes_ = 0;  // Of the live storages that have had an upload.
  std::uint64_t high_bytes_ = 0;
  std::uint64_t ops_at_upload_ = 0;
  bool loading_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Region> waiting_;
  const Buffer* being_read_ = nullptr;
  bool stopping_ = false;
  std::atomic<bool> refused_ = false;  // The cache takes no more.
  std::atomic<std::size_t> unfinished_ = 0;
  std::thread thread_;
};

}  // namespace teletensor::server
