#include "server/store/entry_file.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>

#include <future>

#include "server/store/disk_space.h"
#include "shared/net/crypto.h"

namespace teletensor::server {
namespace {

using store::kBlockBytes;

// The disk starts on each stretch of this size at once, so that little is left for `finish`.
constexpr std::uint64_t kWritebackBlocks = 16;

// One thread can't keep up with memory, or with a good disk.
std::size_t helper_count(std::uint64_t size_bytes) {
  constexpr std::uint64_t kMostThreads = 8;
  cpu_set_t cores;
  if (size_bytes < 2 * kBlockBytes || sched_getaffinity(0, sizeof cores, &cores) != 0) return 0;
  return std::min({size_bytes / kBlockBytes, std::uint64_t(CPU_COUNT(&cores)), kMostThreads}) - 1;
}

}  // namespace

void reserve_disk(const Descriptor& file, std::uint64_t size_bytes) {
  const std::uint64_t free_bytes = usable_disk_bytes(file);
  if (size_bytes <= free_bytes &&
      (fallocate(file.get(), FALLOC_FL_KEEP_SIZE, 0, off_t(size_bytes)) == 0 ||
       errno == EOPNOTSUPP))
    return;
  throw Error(ErrorKind::kFile, "it takes ", format_bytes(size_bytes), ", and ",
              size_bytes > free_bytes
                  ? concat("the server's disk has only ", format_bytes(free_bytes), " to spare")
                  : "the server's disk says: " + describe_errno(errno),
              "; remove some entries, or tell its operator");
}

EntryReader::EntryReader(Descriptor file)
    : file_(std::move(file)),
      front_(store::Front::read(file_)),
      is_checked_(front_.checksums.size()) {}

void EntryReader::read(std::uint64_t position, std::span<char> into) {
  const store::Extent& extent = front_.extent;
  if (position > extent.body_bytes || into.size() > extent.body_bytes - position) {
    throw Error(ErrorKind::kValue, into.size(), " bytes at ", position, " lie outside its ",
                extent.body_bytes);
  }
  if (into.empty()) return;
  const std::uint64_t first = position / kBlockBytes;
  const std::uint64_t end = position + into.size();
  std::atomic<std::uint64_t> next = first;
  const auto work = [&] {
    for (std::uint64_t block = next++; block * kBlockBytes < end; block = next++) {
      const std::uint64_t from = std::max(position, block * kBlockBytes);
      const std::uint64_t to = std::min(end, (block + 1) * kBlockBytes);
      read_in_block(from, into.subspan(from - position, to - from),
                    scratch_[block == first ? 0 : 1]);
    }
  };
  std::vector<std::future<void>> helpers(helper_count(into.size()));
  for (std::future<void>& helper : helpers) helper = std::async(work);
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

void EntryReader::read_in_block(std::uint64_t position, std::span<char> into,
                                std::string& scratch) {
  const std::uint64_t block = position / kBlockBytes;
  const std::uint64_t block_bytes = front_.extent.block_bytes(block);
  if (into.size() == block_bytes) return read_block(block, into);
  if (is_checked_[block] != 0)
    return store::read_at(file_, front_.extent.front_bytes() + position, into);
  scratch.resize(block_bytes);
  read_block(block, scratch);
  scratch.copy(into.data(), into.size(), position % kBlockBytes);
}

void EntryReader::read_block(std::uint64_t block, std::span<char> into) {
  store::read_at(file_, front_.extent.front_bytes() + (block * kBlockBytes), into);
  const bool is_whole =
      front_.extent.checksum(block, {into.data(), into.size()}) == front_.checksums[block];
  is_checked_[block] = is_whole ? 1 : 0;
  if (is_whole) return;
  throw Error(ErrorKind::kFormat, "it is damaged: block ", block + 1, " of ", is_checked_.size(),
              " doesn't match its checksum; save it again, or have it restored from a backup");
}

EntryWriter::EntryWriter(Descriptor file, store::Extent extent)
    : file_(std::move(file)), front_{extent} {
  struct stat status{};
  fstat(file_.get(), &status);
  const std::uint64_t end = std::min<std::uint64_t>(status.st_size, extent.file_bytes());
  while (extent.front_bytes() + position() + kBlockBytes <= end) {
    store::read_at(file_, extent.front_bytes() + position(), block_);
    front_.checksums.push_back(extent.checksum(front_.checksums.size(), block_));
  }
}

void EntryWriter::rewind(std::uint64_t to) {
  if (to == position()) return;
  if (to > position() || to % kBlockBytes != 0)
    throw Error(ErrorKind::kValue, "a write at ", to, " doesn't follow those up to ", position());
  front_.checksums.resize(to / kBlockBytes);
  held_ = 0;
}

void EntryWriter::require_room(std::uint64_t size_bytes) const {
  if (size_bytes > front_.extent.body_bytes - position())
    throw Error(ErrorKind::kValue, "it has more bytes than were announced");
}

void EntryWriter::append(std::uint64_t size_bytes, const Produce& produce) {
  require_room(size_bytes);
  for (std::uint64_t done = 0; done < size_bytes;) {
    const std::size_t count = std::min(size_bytes - done, kBlockBytes - held_);
    produce(done, {&block_[held_], count});
    done += count;
    held_ += count;
    if (held_ == kBlockBytes) write_block(block_);
  }
}

void EntryWriter::append(std::string_view bytes) {
  require_room(bytes.size());
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, kBlockBytes - held_);
    bytes.remove_prefix(piece.size());
    if (piece.size() == kBlockBytes) {
      write_block(piece);
    } else {
      append(piece.size(),
             [&](std::uint64_t, std::span<char> room) { piece.copy(room.data(), room.size()); });
    }
  }
}

void EntryWriter::write_block(std::string_view bytes) {
  const std::uint64_t block = front_.checksums.size();
  const std::uint64_t offset = front_.extent.front_bytes() + (block * kBlockBytes);
  const std::uint64_t checksum = front_.extent.checksum(block, bytes);
  store::write_at(file_, offset, bytes);
  front_.checksums.push_back(checksum);
  held_ = 0;
  if (block == 0 || block % kWritebackBlocks != 0) return;
  constexpr off_t kStretchBytes = kWritebackBlocks * kBlockBytes;
  sync_file_range(file_.get(), off_t(offset) - kStretchBytes, kStretchBytes, SYNC_FILE_RANGE_WRITE);
}

void EntryWriter::read_back(std::uint64_t from, std::span<char> into) const {
  const std::uint64_t written = position() - held_;
  const std::size_t count = std::min(into.size(), written - std::min(from, written));
  store::read_at(file_, front_.extent.front_bytes() + from, into.first(count));
  if (count < into.size())
    block_.copy(into.data() + count, into.size() - count, from + count - written);
}

void EntryWriter::finish() {
  if (position() != front_.extent.body_bytes)
    throw Error(ErrorKind::kValue, "it has fewer bytes than were announced");
  if (held_ > 0) write_block({block_.data(), held_});
  store::write_at(file_, 0, front_.encode());
  if (fsync(file_.get()) != 0) throw Error(ErrorKind::kFile, describe_errno(errno));
}

std::string fingerprint_of(const store::Front& front) { return net::sha256(front.encode()); }

}  // namespace teletensor::server
