#include "client/python/device/pinned.h"

#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <unordered_map>

namespace teletensor::device {
namespace {

// A read shares it with the tensor, which may go first.
struct Block {
  struct Read {
    std::weak_ptr<client::Connection> connection;
    std::uint64_t batch = 0;
  };

  std::unique_ptr<void, void (*)(void*)> data;
  std::mutex mutex;
  std::vector<Read> last_reads;  // One for each session.
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  // Never destroyed, since tensors may be used until the very end.
  static PinnedAllocator& shared() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size_bytes) override {
    std::shared_ptr<Block> block(new Block{.data{c10::alloc_cpu(size_bytes), c10::free_cpu}});
    void* const data = block->data.get();
    if (data != nullptr && !in_forked_child()) {
      const std::scoped_lock lock(mutex_);
      blocks_.emplace(data, std::move(block));
      return {data, data, release, at::kCPU};
    }
    return {data, block->data.release(), c10::free_cpu, at::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }

  // It keeps no freed memory, and no account.
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return false;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  std::shared_ptr<Block> find(const void* data) {
    if (in_forked_child()) return nullptr;
    const std::scoped_lock lock(mutex_);
    const auto found = blocks_.find(data);
    return found != blocks_.end() ? found->second : nullptr;
  }

 private:
  // A forked child leaves the lock alone, since another of its parent's threads may have held it.
  static void release(void* data) {
    if (in_forked_child()) return;
    const std::scoped_lock lock(shared().mutex_);
    shared().blocks_.erase(data);
  }

  std::mutex mutex_;
  std::unordered_map<const void*, std::shared_ptr<Block>> blocks_;
};

}  // namespace

at::HostAllocator& pinned_allocator() { return PinnedAllocator::shared(); }

bool is_pinned(const void* data) { return PinnedAllocator::shared().find(data) != nullptr; }

bool start_read(const at::Tensor& into, const RemoteStorage& from, std::uint64_t offset_bytes) {
  const std::shared_ptr<Block> block = PinnedAllocator::shared().find(into.storage().data());
  if (!block) return false;
  const std::span bytes(static_cast<char*>(into.mutable_data_ptr()), into.nbytes());
  std::ranges::fill(bytes, into.scalar_type() == at::kBool ? '\x01' : '\xff');
  const auto& connection = from.device->live_connection();
  const std::uint64_t batch =
      connection->stream().download_ahead(from.id(Access::kRead), offset_bytes, bytes, block);
  const std::scoped_lock lock(block->mutex);
  std::erase_if(block->last_reads, [&](const Block::Read& read) {
    return !read.connection.owner_before(connection) && !connection.owner_before(read.connection);
  });
  block->last_reads.push_back({connection, batch});
  return true;
}

void finish_reads(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = PinnedAllocator::shared().find(tensor.storage().data());
  if (!block) return;
  std::unique_lock lock(block->mutex);
  const auto reads = block->last_reads;
  lock.unlock();
  for (const Block::Read& read : reads) {
    if (const auto connection = read.connection.lock())
      connection->stream().await_answer(read.batch);
  }
}

}  // namespace teletensor::device
