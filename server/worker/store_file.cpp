#include "server/worker/store_file.h"

namespace teletensor::server {

void StoreFile::read(std::uint64_t position, std::span<char> into) try {
  if (!entry) throw Error(ErrorKind::kValue, "it is a draft; finish it, and then open it");
  entry->read(position, into);
} catch (const Error&) {
  throw in_entry("load", name);
}

Error in_entry(std::string_view verb, std::string_view name) {
  constexpr std::size_t kMostQuotedBytes = 200;
  const Error error = current_error();
  return Error(error.kind(), "can't ", verb, " ",
               store::in_quotes(name.substr(0, kMostQuotedBytes)), ": ", error.what());
}

void copy_to_device(const std::function<void(std::uint64_t, std::span<char>)>& read,
                    std::uint64_t position, Backend& backend, const Region& to) {
  if (to.size_bytes == 0) return;
  if (char* const address = backend.host_address(*to.buffer))
    return read(position, {address + to.offset_bytes, to.size_bytes});
  constexpr std::uint64_t kPieceBytes = 8 * store::kBlockBytes;
  std::string piece;
  for (std::uint64_t done = 0; done < to.size_bytes; done += piece.size()) {
    piece.resize(
        std::min(to.size_bytes - done, kPieceBytes - ((position + done) % store::kBlockBytes)));
    read(position + done, piece);
    backend.write(*to.buffer, to.offset_bytes + done, piece);
  }
}

}  // namespace teletensor::server
