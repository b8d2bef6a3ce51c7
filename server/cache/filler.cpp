#include "server/cache/filler.h"

#include <sys/resource.h>

namespace teletensor::server {
namespace {

// Such as a conversion after each tensor.
constexpr std::uint64_t kMaxOpsWhileLoading = 8;
// A fall this large is a model that has been dropped, and the next starts afresh.
constexpr std::uint64_t kModelBytes = std::uint64_t{1} << 30;

}  // namespace

CacheFiller::~CacheFiller() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void CacheFiller::note_upload(Storage& storage, std::uint64_t offset_bytes, std::size_t size_bytes,
                              bool is_cached, std::uint64_t ops) {
  if (cache_ == nullptr || size_bytes < net::kMinCachedBytes) return;
  if (!std::exchange(storage.uploaded, true)) uploaded_bytes_ += storage.size_bytes;
  loading_ =
      uploaded_bytes_ > high_bytes_ || (loading_ && ops - ops_at_upload_ <= kMaxOpsWhileLoading);
  high_bytes_ = std::max(high_bytes_, uploaded_bytes_);
  ops_at_upload_ = ops;
  if (!loading_ || is_cached || refused_ || unfinished_ == CacheFile::kMaxSlots) return;
  storage.uncached_end_bytes = std::max(storage.uncached_end_bytes, offset_bytes + size_bytes);
  if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
  ++unfinished_;
  {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back({storage.buffer.get(), offset_bytes, size_bytes});
  }
  changed_.notify_all();
}

void CacheFiller::before_free(Storage& storage) {
  if (!storage.uploaded) return;
  before_change(storage, 0);
  uploaded_bytes_ -= storage.size_bytes;
  if (high_bytes_ - uploaded_bytes_ > kModelBytes) high_bytes_ = uploaded_bytes_;
}

// This thread does the work itself, since the other may get no time on a busy machine.
void CacheFiller::finish(Storage& storage) {
  storage.uncached_end_bytes = 0;
  if (is_idle()) return;
  const Buffer* const buffer = storage.buffer.get();
  std::unique_lock lock(mutex_);
  for (;;) {
    const auto next = std::ranges::find(waiting_, buffer, &Region::buffer);
    if (next == waiting_.end()) break;
    const Region chunk = *next;
    waiting_.erase(next);
    save(chunk, lock, false);
  }
  changed_.wait(lock, [&] { return being_read_ != buffer; });
}

void CacheFiller::work() {
  setpriority(PRIO_PROCESS, 0, 19);  // On Linux that is this thread's alone.
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    const Region chunk = waiting_.front();
    waiting_.pop_front();
    save(chunk, lock, true);
  }
}

void CacheFiller::save(const Region& chunk, std::unique_lock<std::mutex>& lock,
                       bool in_background) {
  thread_local std::string bytes;
  if (in_background) being_read_ = chunk.buffer;
  lock.unlock();
  try {
    bytes.resize(chunk.size_bytes);
    if (!refused_) backend_.read(*chunk.buffer, chunk.offset_bytes, bytes);
  } catch (const std::exception&) {
    refused_ = true;  // The executor will meet the same failure, and report it.
  }
  if (in_background) {
    const std::scoped_lock done(mutex_);
    being_read_ = nullptr;
    changed_.notify_all();
  }
  if (!refused_ && cache_->store(bytes) >= CacheFile::Stored::kFull) refused_ = true;
  --unfinished_;
  lock.lock();
}

}  // namespace teletensor::server
