#include "client/store/store.h"

#include "schema/teletensor.capnp.h"
#include "shared/net/flat_message.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::client {
namespace {

using Request = wire::StoreRequest::Builder;
using Reply = net::FlatMessage<wire::StoreReply>;

constexpr std::size_t kMaxListed = 100'000;

// Asks, and gives the reply to `read`.
template <class Fill, class Read>
auto ask(Stream& stream, const Fill& fill, const Read& read) {
  Reply reply(stream.ask_store(net::flatten<wire::StoreRequest>(fill)));
  try {
    return read(reply.get());
  } catch (const kj::Exception&) {
    throw Error(ErrorKind::kProtocol, "the server's answer about its store is malformed");
  }
}

// A name that is refused here never reaches the stream, where it would count as a failed op.
std::string_view checked(std::string_view name) {
  store::encode_name(name);
  return name;
}

StorageId create(Stream& stream, std::string_view name, store::Extent extent, bool resumes) {
  extent.check();
  return stream.create_file({{}, checked(name), extent.header_bytes, extent.body_bytes, resumes});
}

}  // namespace

store::Front StoreFile::describe(std::uint64_t first_block, std::string* header) const {
  const auto fill = [&](Request request) {
    auto wanted = request.initDescribe();
    wanted.setFile(std::uint32_t(id_));
    wanted.setFirstBlock(first_block);
  };
  return ask(stream_, fill, [&](wire::StoreReply::Reader reply) {
    const auto found = reply.getDescription();
    if (header != nullptr) *header = net::as_view(found.getHeader());
    store::Front front{{found.getHeaderBytes(), found.getBodyBytes()}};
    front.extent.check();
    for (const std::uint64_t checksum : found.getChecksums()) front.checksums.push_back(checksum);
    return front;
  });
}

store::Front StoreFile::front() const {
  store::Front front = describe(0);
  for (bool has_more = !front.checksums.empty();
       has_more && front.checksums.size() < front.extent.blocks();) {
    const std::vector<std::uint64_t> more = describe(front.checksums.size()).checksums;
    front.checksums.insert(front.checksums.end(), more.begin(), more.end());
    has_more = !more.empty();
  }
  return front;
}

StoreEntry::StoreEntry(Stream& stream, DeviceId device, std::string_view name)
    : StoreFile(stream, stream.open_file(device, checked(name))) {
  std::string start;
  extent_ = describe(UINT64_MAX, &start).extent;
  const std::size_t known_bytes = start.size();
  start.resize(extent_.header_bytes);
  if (known_bytes < start.size())
    stream_.download(id_, known_bytes, std::span(start).subspan(known_bytes));
  header_ = store::header_from_body(start);
}

void StoreEntry::load(std::uint64_t offset, StorageId to, std::uint64_t to_offset,
                      std::uint64_t size_bytes) const {
  if (size_bytes > 0)
    stream_.send_to_store(
        instruction::Load{id_, extent_.header_bytes + offset, to, to_offset, size_bytes});
}

void StoreEntry::read(std::uint64_t offset, std::span<char> into) const {
  if (!into.empty()) stream_.download(id_, extent_.header_bytes + offset, into);
}

StoreDraft::StoreDraft(Stream& stream, std::string_view name, std::string_view header,
                       std::uint64_t data_bytes)
    : StoreDraft(stream, name, data_bytes, store::header_in_body(header)) {}

StoreDraft::StoreDraft(Stream& stream, std::string_view name, std::uint64_t data_bytes,
                       const std::string& body_header)
    : StoreFile(stream, create(stream, name, {body_header.size(), body_header.size() + data_bytes},
                               /*resumes=*/false)) {
  append(body_header);
}

StoreDraft::StoreDraft(Stream& stream, std::string_view name, store::Extent extent)
    : StoreFile(stream, create(stream, name, extent, /*resumes=*/true)) {}

void StoreDraft::append(std::string_view bytes, std::shared_ptr<void> owner) {
  stream_.upload(id_, position_, bytes, std::move(owner));
  position_ += bytes.size();
}

void StoreDraft::append(StorageId from, std::uint64_t offset, std::uint64_t size_bytes) {
  if (size_bytes > 0) stream_.send_to_store(instruction::Save{id_, from, offset, size_bytes});
  position_ += size_bytes;
}

void StoreDraft::finish() {
  stream_.send_to_store(instruction::Finish{id_});
  stream_.flush();
}

StoreListing list_store(Stream& stream) {
  StoreListing listing;
  const auto add_page = [&](wire::StoreReply::Reader reply) {
    const auto page = reply.getListing();
    listing.used_bytes = page.getUsedBytes();
    listing.quota_bytes = page.getQuotaBytes();
    for (const auto entry : page.getEntries()) {
      listing.items.push_back(
          {entry.getName(), entry.getSizeBytes(), entry.getSavedAt(), entry.getIsUnfinished()});
    }
    return page.getEntries().size() > 0 && listing.items.size() < kMaxListed;
  };
  const auto next_page = [&](Request request) {
    request.setList(listing.items.empty() ? "" : listing.items.back().name);
  };
  while (ask(stream, next_page, add_page)) {
  }
  return listing;
}

void remove_from_store(Stream& stream, std::string_view name) {
  const std::string own(checked(name));
  try {
    stream.ask_store(net::flatten<wire::StoreRequest>([&](Request out) { out.setRemove(own); }));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kValue) throw;
    throw Error(error.kind(), "can't remove ", store::in_quotes(name), ": ", error.what());
  }
}

std::string pull_to_store(Stream& stream, const HubModel& model, const ShowProgress& show) try {
  stream.ask_store(net::flatten<wire::StoreRequest>([&](Request request) {
    auto pull = request.initPull();
    pull.setRepository(model.repository);
    pull.setRevision(model.revision);
    pull.setToken(model.token);
  }));
  std::string name;
  while (name.empty()) {  // The server has the deadline.
    name = ask(
        stream, [](Request request) { request.setProgress(); },
        [&](wire::StoreReply::Reader reply) {
          const auto progress = reply.getProgress();
          if (progress.getTotalBytes() > 0) show(progress.getDoneBytes(), progress.getTotalBytes());
          return std::string(progress.getName());
        });
  }
  return name;
} catch (const Error& error) {
  if (error.kind() > ErrorKind::kUnsupported) throw;
  // It may be a link that was pasted by mistake.
  const bool is_plain =
      model.repository.size() < 200 && model.repository.find('@') == std::string::npos;
  throw Error(error.kind(), "can't pull ", is_plain ? store::in_quotes(model.repository) : "that",
              ": ", error.what());
}

}  // namespace teletensor::client
