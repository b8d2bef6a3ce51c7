#include "server/worker/store_files.h"

#include "shared/net/flat_message.h"

namespace teletensor::server {
namespace {

using Purpose = StorageAccess::Purpose;
using Request = wire::KeeperRequest::Builder;

constexpr std::size_t kMaxOpenFiles = 2048;
constexpr std::size_t kMaxRequestBytes = 8192;
constexpr std::uint64_t kPageChecksums = 8192;
constexpr std::uint64_t kPageHeaderBytes = std::uint64_t{120} << 10;

// To an instruction that has no op's outputs to poison, an earlier failure is one of its own.
StoreFile& file_in(const Storage& storage) {
  if (storage.poison) throw Error(*storage.poison);
  if (!storage.file) throw Error(ErrorKind::kValue, "that storage is not a file of the store");
  return *storage.file;
}

// A client's size must not be taken for the one that stands for all of a storage.
StorageUse use_of_bytes(Storage& storage, std::uint64_t offset_bytes, std::uint64_t size_bytes,
                        Access access) {
  return {&storage, offset_bytes, std::min(size_bytes, StorageUse::kAllBytes - 1), access};
}

}  // namespace

void StoreFiles::require_room() const {
  if (open_count_ < kMaxOpenFiles) return;
  throw Error(ErrorKind::kRuntime, "a session may have ", kMaxOpenFiles,
              " entries open at once; delete some of its data loaders");
}

void StoreFiles::open_entry(Storage& file, const std::string& name) try {
  require_room();
  store::encode_name(name);
  EntryReader entry(keeper_.ask([&](Request request) { request.setOpen(name); }).take_descriptor());
  file.file = std::make_shared<StoreFile>(StoreFile{name, std::move(entry)});
  ++open_count_;
} catch (const Error&) {
  throw in_entry("load", name);
}

void StoreFiles::open_draft(Storage& file, const std::string& name, store::Extent extent,
                            bool resumes) try {
  require_room();
  store::encode_name(name);
  extent.check();
  Packet reply = keeper_.ask([&](Request request) {
    auto wanted = request.initCreate();
    wanted.setName(name);
    wanted.setSizeBytes(extent.file_bytes());
    wanted.setResumes(resumes);
  });
  file.file = std::make_shared<StoreFile>(
      StoreFile{name, std::nullopt, EntryWriter(reply.take_descriptor(), extent),
                reply.get<wire::KeeperReply>().getDraft(), resumes});
  ++open_count_;
} catch (const Error&) {
  throw in_entry("save", name);
}

void StoreFiles::open(Storage& file, std::string_view name) {
  file.poison = runner_.attempt([&] { open_entry(file, std::string(name)); });
}

void StoreFiles::create(Storage& file, const instruction::Create& decoded) {
  file.poison = parts_.failures.current_cause();
  if (file.poison) return;
  file.poison = runner_.attempt([&] {
    open_draft(file, std::string(decoded.name), {decoded.header_bytes, decoded.body_bytes},
               decoded.resumes);
  });
}

void StoreFiles::close(Storage& file) {
  if (!file.file) return;
  const bool is_unfinished = file.file->draft && !file.file->resumes;
  file.file = nullptr;
  --open_count_;
  try {
    if (is_unfinished) keeper_.ask([](Request request) { request.setSweep(); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next draft sweeps first
  }
}

// A draft that has missed anything can never be finished, so it gives its space back at once.
template <class Action>
void StoreFiles::change_draft(Storage& file, const Action& action) {
  const Cause cause = runner_.attempt([&] {
    StoreFile& own = file_in(file);
    try {
      if (!own.draft) throw Error(ErrorKind::kValue, "it was opened for reading");
      action(own, *own.draft);
    } catch (const Error& error) {
      if (ends_session(error)) throw;
      throw Error(error.kind(), in_entry("save", own.name).what(),
                  ". Any older entry of that name is unchanged");
    }
  });
  if (!cause || !file.file || !file.file->draft) return;
  close(file);
  file.poison = cause;
}

void StoreFiles::write(Storage& file, const instruction::Write& decoded) {
  change_draft(file, [&](StoreFile&, EntryWriter& draft) {
    draft.rewind(decoded.offset_bytes);
    draft.append(decoded.bytes);
  });
}

void StoreFiles::save(const instruction::Save& decoded) {
  runner_.attempt([&] {
    change_draft(parts_.storages.at(decoded.file), [&](StoreFile&, EntryWriter& draft) {
      Storage& from = parts_.storages.at(decoded.from);
      const StorageUse use =
          use_of_bytes(from, decoded.offset_bytes, decoded.size_bytes, Access::kRead);
      if (const Cause cause = parts_.access.acquire(use, Purpose::kTransfer).refusal)
        throw poisoned_by(cause);
      draft.append(decoded.size_bytes, [&](std::uint64_t done_bytes, std::span<char> piece) {
        parts_.backend.read(*from.buffer, decoded.offset_bytes + done_bytes, piece);
      });
    });
  });
}

void StoreFiles::finish(StorageId id) {
  runner_.attempt([&] {
    Storage& file = parts_.storages.at(id);
    parts_.checks.settle_all();  // An op before the save may have failed.
    change_draft(file, [&](StoreFile& own, EntryWriter& draft) {
      if (const Cause cause = parts_.failures.current_cause()) throw Error(*cause);
      draft.finish();
      keeper_.ask([&](Request request) {
        auto finished = request.initFinish();
        finished.setName(own.name);
        finished.setDraft(own.draft_file);
      });
      own.draft.reset();
    });
  });
}

void StoreFiles::load(const instruction::Load& decoded) {
  Storage* changed = nullptr;
  const Cause cause = runner_.attempt([&] {
    Storage& to = parts_.storages.at(decoded.to);
    const StorageUse use =
        use_of_bytes(to, decoded.offset_bytes, decoded.size_bytes, Access::kUpdate);
    if (const Cause refusal = parts_.access.acquire(use, Purpose::kTransfer).refusal)
      return parts_.access.skip({&use, 1}, refusal);
    if (decoded.size_bytes == 0) return;
    changed = &to;
    to.written = true;
    copy_to_device(std::bind_front(&StoreFile::read, &file_in(parts_.storages.at(decoded.file))),
                   decoded.position, parts_.backend,
                   {to.buffer.get(), decoded.offset_bytes, decoded.size_bytes});
  });
  if (cause && changed != nullptr) changed->poison = cause;
}

std::string StoreFiles::answer(std::string_view request) try {
  if (request.size() > kMaxRequestBytes)
    throw Error(ErrorKind::kValue, "that name, revision or token is far too long");
  net::FlatMessage<wire::StoreRequest> message(request, {kMaxRequestBytes / sizeof(capnp::word)});
  const wire::StoreRequest::Reader asked = message.get();
  if (asked.isDescribe()) {
    return net::flatten<wire::StoreReply>(
        [&](wire::StoreReply::Builder reply) { describe(asked.getDescribe(), reply); });
  }
  Packet answer = keeper_.ask([&](Request out) { out.setClient(asked); });
  return net::flatten_copy(answer.get<wire::KeeperReply>().getClient());
} catch (const kj::Exception& error) {
  throw Error(ErrorKind::kProtocol,
              "a request to the store is malformed: ", error.getDescription().cStr());
}

void StoreFiles::describe(wire::StoreRequest::Describe::Reader asked,
                          wire::StoreReply::Builder reply) {
  StoreFile& file = file_in(parts_.storages.at(StorageId(asked.getFile())));
  if (file.front() == nullptr) throw Error(ErrorKind::kValue, "that draft is finished");
  const auto& [extent, checksums] = *file.front();
  const std::uint64_t first = std::min(asked.getFirstBlock(), checksums.size());
  auto out = reply.initDescription();
  out.setHeaderBytes(extent.header_bytes);
  out.setBodyBytes(extent.body_bytes);
  out.setChecksums(
      kj::arrayPtr(checksums.data() + first, std::min(checksums.size() - first, kPageChecksums)));
  if (!file.entry || first < checksums.size()) return;
  kj::ArrayPtr<char> header =
      out.initHeader(std::min(extent.header_bytes, kPageHeaderBytes)).asChars();
  file.read(0, {header.begin(), header.size()});
}

}  // namespace teletensor::server
