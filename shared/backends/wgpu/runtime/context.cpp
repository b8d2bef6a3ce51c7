#include "shared/backends/wgpu/runtime/context.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "shared/backends/wgpu/runtime/loop_probe.h"

namespace teletensor::wgpu {
namespace {

constexpr std::uint64_t kWordBytes = 4;
constexpr std::uint64_t kPieceBytes = 8 << 20;
// Freed blocks are kept up to this much more than those in use.
constexpr std::uint64_t kSpareBytes = std::uint64_t{1} << 30;

struct OpenContexts {
  std::mutex mutex;
  std::map<std::uint32_t, Context*> by_index;
};

OpenContexts& open_contexts() {
  static OpenContexts& open = *new OpenContexts;
  return open;
}

// A driver's threads must not be at work while its libraries are taken down.
void wait_before_exit() {
  const std::scoped_lock lock(open_contexts().mutex);
  for (const auto& [index, context] : open_contexts().by_index) {
    try {
      context->synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device does no work
    }
  }
}

// WebGPU doesn't tell an adapter's memory. A discrete GPU refuses a buffer that doesn't fit, but
// the others take the host's, which Linux promises beyond what it has.
std::uint64_t capacity_of(const Adapter& adapter) {
  if (adapter.type == WGPUAdapterType_DiscreteGPU) return std::uint64_t{1} << 40;
  return std::uint64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

}  // namespace

class Context::BatchFence final : public Fence {
 public:
  BatchFence(Context& context, std::uint64_t batch) : context_(context), batch_(batch) {}

  // A thread that has the lock may be waiting for the device, and then does the polling.
  bool passed() override {
    if (context_.queue_.has_finished(batch_)) return true;
    if (const std::unique_lock lock(context_.mutex_, std::try_to_lock); lock)
      context_.queue_.poll();
    return context_.queue_.has_finished(batch_);
  }

 private:
  Context& context_;
  std::uint64_t batch_;
};

Context::Context(std::uint32_t index)
    : device_(index), capacity_bytes_(capacity_of(require_adapter(index))) {}

Context& Context::open(std::uint32_t index) {
  auto& [mutex, by_index] = open_contexts();
  const std::scoped_lock lock(mutex);
  if (!by_index.contains(index)) {
    // Its device calls back into it, so one that is refused is not destroyed either.
    auto* const context = new Context(index);
    if (require_adapter(index).is_software()) require_long_loops(*context);
    by_index.emplace(index, context);
    std::atexit(wait_before_exit);
  }
  return *by_index.at(index);
}

Error Context::out_of_memory(std::uint64_t size_bytes) const {
  return Error(ErrorKind::kOutOfMemory, "out of memory on ", traits().name, ": asked for ",
               format_bytes(size_bytes), " with ", format_bytes(pool_.use().in_use_bytes),
               " in use; free tensors or use smaller ones");
}

Pool::Lease Context::take_page(std::uint64_t size_bytes) {
  if (Pool::Lease reused = pool_.reuse(size_bytes)) return reused;
  const MemoryUse use = pool_.use();
  const std::uint64_t most_bytes =
      std::min({capacity_bytes_, limit_bytes_.load(), (2 * use.in_use_bytes) + kSpareBytes});
  if (use.reserved_bytes > use.in_use_bytes && use.reserved_bytes + size_bytes > most_bytes)
    release_cached_memory();
  try {
    return pool_.create(size_bytes);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kOutOfMemory) throw;
    release_cached_memory();
    return pool_.create(size_bytes);
  }
}

void Context::require_room(std::uint64_t size_bytes) const {
  const std::uint64_t most_bytes = std::min(capacity_bytes_, limit_bytes_.load());
  if (size_bytes > most_bytes - std::min(most_bytes, pool_.use().in_use_bytes))
    throw out_of_memory(size_bytes);
}

std::unique_ptr<Memory> Context::allocate(std::uint64_t size_bytes) {
  const auto held = lock();
  require_room(size_bytes);
  try {
    auto memory = std::make_unique<Memory>(*this, size_bytes);
    for (std::uint64_t done = 0; done < size_bytes; done += traits().page_bytes)
      memory->pages.push_back(take_page(std::min(size_bytes - done, traits().page_bytes)));
    return memory;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kOutOfMemory) throw;
    release_cached_memory();
    throw out_of_memory(size_bytes);
  }
}

void Context::release_cached_memory() {
  const auto held = lock();
  synchronize();
  queue_.forget_bind_groups();
  pool_.trim();
  staging_.trim();
}

Block& Context::page_at(Memory& memory, std::uint64_t offset_bytes) const {
  return *memory.pages.at(offset_bytes / traits().page_bytes);
}

// A page is a whole number of pieces.
std::uint64_t Context::piece_at(std::uint64_t offset_bytes, std::uint64_t size_bytes) const {
  return std::min(size_bytes, kPieceBytes - (offset_bytes % kPieceBytes));
}

// WebGPU copies whole words. A word that has other bytes of the storage must be read first.
void Context::write_within_word(Memory& to, std::uint64_t offset_bytes, std::string_view from) {
  const std::uint64_t start = offset_bytes / kWordBytes * kWordBytes;
  std::string word(kWordBytes, 0);
  if (start < offset_bytes || offset_bytes + from.size() < to.size_bytes) read(to, start, word);
  word.replace(offset_bytes - start, from.size(), from);
  queue_.write(page_at(to, start), start % traits().page_bytes, word);
}

void Context::write(Memory& to, std::uint64_t offset_bytes, std::string_view from) {
  const auto held = lock();
  while (!from.empty()) {
    std::uint64_t size_bytes = piece_at(offset_bytes, from.size()) / kWordBytes * kWordBytes;
    if (offset_bytes % kWordBytes != 0 || size_bytes == 0) {
      size_bytes = std::min<std::uint64_t>(from.size(), kWordBytes - (offset_bytes % kWordBytes));
      write_within_word(to, offset_bytes, from.substr(0, size_bytes));
    } else {
      queue_.write(page_at(to, offset_bytes), offset_bytes % traits().page_bytes,
                   from.substr(0, size_bytes));
    }
    offset_bytes += size_bytes;
    from.remove_prefix(size_bytes);
  }
}

Readback Context::begin_read(Memory& from, std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  const auto held = lock();
  const std::uint64_t before = offset_bytes % kWordBytes;
  const std::uint64_t whole = (before + size_bytes + kWordBytes - 1) / kWordBytes * kWordBytes;
  Readback readback{staging_.reuse(whole), before};
  if (!readback.staging) readback.staging = staging_.create(whole);
  queue_.copy(*readback.staging, 0, page_at(from, offset_bytes),
              (offset_bytes - before) % traits().page_bytes, whole);
  return readback;
}

void Context::end_read(const Readback& readback, std::span<char> into) {
  const auto held = lock();
  queue_.read(*readback.staging, readback.offset_bytes, into);
}

// The device copies each piece while the host takes the one before.
void Context::read(Memory& from, std::uint64_t offset_bytes, std::span<char> into) {
  const auto held = lock();
  Readback earlier;
  std::span<char> earlier_place;
  while (!into.empty()) {
    const std::uint64_t size_bytes = piece_at(offset_bytes, into.size());
    Readback next = begin_read(from, offset_bytes, size_bytes);
    queue_.flush();
    if (earlier.staging) end_read(earlier, earlier_place);
    earlier = std::move(next);
    earlier_place = into.first(size_bytes);
    into = into.subspan(size_bytes);
    offset_bytes += size_bytes;
  }
  if (earlier.staging) end_read(earlier, earlier_place);
}

// WebGPU has no copies between adapters, so those go through the host.
std::unique_ptr<Memory> Context::copy_of(Memory& from, std::uint64_t offset_bytes,
                                         std::uint64_t size_bytes) {
  size_bytes = (size_bytes + kWordBytes - 1) / kWordBytes * kWordBytes;
  std::unique_ptr<Memory> copy = allocate(size_bytes);
  std::string piece;
  for (std::uint64_t done = 0; done < size_bytes;) {
    const std::uint64_t source = offset_bytes + done;
    const std::uint64_t count = piece_at(source, piece_at(done, size_bytes - done));
    if (&from.context == this) {
      const auto held = lock();
      queue_.copy(page_at(*copy, done), done % traits().page_bytes, page_at(from, source),
                  source % traits().page_bytes, count);
    } else {
      piece.resize(count);
      from.context.read(from, source, piece);
      write(*copy, done, piece);
    }
    done += count;
  }
  return copy;
}

void Context::synchronize() {
  const auto held = lock();
  queue_.wait_for(queue_.flush());
}

std::unique_ptr<Fence> Context::fence() {
  const auto held = lock();
  return std::make_unique<BatchFence>(*this, queue_.flush());
}

}  // namespace teletensor::wgpu
