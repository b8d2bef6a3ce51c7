#include "shared/backends/gpu/runtime/staging.h"

#include <cstring>

namespace teletensor::gpu {
namespace {

constexpr std::size_t kRingBytes = std::size_t{16} << 20;
constexpr std::size_t kUploadPieceBytes = std::size_t{1} << 20;
// Up to this size, a second copy would take longer than the bus does.
constexpr std::size_t kDirectBytes = std::size_t{64} << 10;
constexpr std::size_t kStagedCopierPieceBytes = std::size_t{256} << 10;
constexpr std::size_t kSlotsInBlock = 256;

void copy(void* to, const void* from, std::size_t size_bytes, cudaMemcpyKind kind,
          cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, size_bytes, kind, stream), "copy a tensor");
}

}  // namespace

Uploader::Uploader(cudaStream_t ops)
    : ops_(ops), pinned_(allocate_pinned(kRingBytes)), ring_(kRingBytes) {
  void* landing = nullptr;
  check(cudaMalloc(&landing, kRingBytes), "stage uploads");
  landing_.reset(static_cast<char*>(landing));
}

std::size_t Uploader::make_room(std::size_t size_bytes) {
  for (;;) {
    if (const std::optional<std::size_t> offset = ring_.take(size_bytes)) return *offset;
    // A piece whose copy failed has no event, so each piece waits for a later one's. That is safe.
    consumed_.empty() ? Event(ops_).wait() : consumed_.front().wait();
    if (!consumed_.empty()) consumed_.pop_front();
    ring_.release_oldest();
  }
}

void Uploader::send(char* to, std::size_t offset_bytes, std::size_t size_bytes) {
  const char* const staged = pinned_.get() + offset_bytes;
  if (size_bytes <= kDirectBytes) return copy(to, staged, size_bytes, cudaMemcpyHostToDevice, ops_);
  char* const landed = landing_.get() + offset_bytes;
  copy(landed, staged, size_bytes, cudaMemcpyHostToDevice, bus_.get());
  Event(bus_.get()).hold(ops_);
  copy(to, landed, size_bytes, cudaMemcpyDeviceToDevice, ops_);
}

void Uploader::write(char* to, std::string_view from) {
  for (std::size_t done = 0; done < from.size(); done += kUploadPieceBytes) {
    const std::string_view piece = from.substr(done, kUploadPieceBytes);
    const std::scoped_lock lock(mutex_);
    const std::size_t offset = make_room(piece.size());
    std::memcpy(pinned_.get() + offset, piece.data(), piece.size());
    send(to + done, offset, piece.size());
    consumed_.emplace_back(ops_);
  }
}

StagedCopier::StagedCopier() : pinned_(allocate_pinned(2 * kStagedCopierPieceBytes)) {}

char* StagedCopier::buffer_for(std::size_t offset_bytes) const {
  return pinned_.get() + (offset_bytes % (2 * kStagedCopierPieceBytes));
}

void StagedCopier::read(const char* from, std::span<char> into, const Event* after) {
  if (into.empty()) return;
  const auto size_at = [&](std::size_t done) {
    return std::min(kStagedCopierPieceBytes, into.size() - done);
  };
  const auto fetch = [&](std::size_t done) {
    copy(buffer_for(done), from + done, size_at(done), cudaMemcpyDeviceToHost, bus_.get());
  };
  const std::scoped_lock lock(mutex_);
  if (after != nullptr) after->hold(bus_.get());
  fetch(0);
  for (std::size_t done = 0; done < into.size(); done += kStagedCopierPieceBytes) {
    const Event arrived(bus_.get());
    if (into.size() - done > kStagedCopierPieceBytes) fetch(done + kStagedCopierPieceBytes);
    arrived.wait();
    std::memcpy(into.data() + done, buffer_for(done), size_at(done));
  }
}

void StagedCopier::write(char* to, std::string_view from) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t done = 0; done < from.size(); done += kStagedCopierPieceBytes) {
    const std::string_view piece = from.substr(done, kStagedCopierPieceBytes);
    std::memcpy(buffer_for(done), piece.data(), piece.size());
    const Event other_buffer_free(bus_.get());
    copy(to + done, buffer_for(done), piece.size(), cudaMemcpyHostToDevice, bus_.get());
    other_buffer_free.wait();
  }
  Event(bus_.get()).wait();
}

void PinnedSlots::add_block() {
  char* const block = blocks_.emplace_back(allocate_pinned(kSlotsInBlock * slot_bytes_)).get();
  for (std::size_t i = 0; i < kSlotsInBlock; ++i) free_.push_back(block + (i * slot_bytes_));
}

PinnedSlots::Slot PinnedSlots::take() {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) add_block();
  Slot slot(free_.back(), {this});
  free_.pop_back();
  return slot;
}

void PinnedSlots::Return::operator()(char* slot) const {
  const std::scoped_lock lock(owner->mutex_);
  owner->free_.push_back(slot);
}

}  // namespace teletensor::gpu
