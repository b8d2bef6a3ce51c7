#include "server/worker/parked_state.h"

#include <nlohmann/json.hpp>

#include "shared/collective/wire.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

using nlohmann::json;
using Parked = wire::ParkedSession;

template <class Ids>
void write_ids(const Ids& ids, capnp::List<std::uint32_t>::Builder out) {
  for (unsigned i = 0; i < out.size(); ++i) out.set(i, std::uint32_t(ids[i]));
}

template <class Ids>
void read_ids(capnp::List<std::uint32_t>::Reader in, Ids& ids) {
  for (unsigned i = 0; i < in.size(); ++i) ids.at(i) = StorageId(in[i]);
}

void write_numbered(std::uint64_t number, const Error& error, Parked::Numbered::Builder out) {
  out.setNumber(number);
  wire::write(out.initFailure(), error);
}

std::uint64_t saved_bytes(const Storage& storage) {
  if (storage.buffer) return storage.size_bytes;
  const StoreFile* const file = storage.file.get();
  return file != nullptr && file->draft && !file->resumes ? file->draft->position() : 0;
}

void write_file(const StoreFile& file, Parked::Storage::Builder storage) {
  if (file.front() == nullptr) return;
  const store::Front& front = *file.front();
  auto out = storage.initFile();
  out.setName(file.name);
  out.setFingerprint(net::as_data(fingerprint_of(front)));
  out.setHeaderBytes(front.extent.header_bytes);
  out.setBodyBytes(front.extent.body_bytes);
  out.setResumes(file.resumes);
  out.setIsDraft(file.draft.has_value());
  if (file.draft) out.setPosition(file.draft->position());
}

void write_storage(const Storage& storage, Parked::Storage::Builder out) {
  out.setDevice(std::uint32_t(storage.device));
  out.setSizeBytes(storage.size_bytes);
  out.setSavedBytes(saved_bytes(storage));
  out.setHasMemory(storage.buffer != nullptr);
  out.setIsWritten(storage.written);
  out.setPoison(storage.poison ? storage.poison->number : 0);
  out.setBornAt(storage.born_at);
  out.setHeldInIncident(storage.held_in_incident);
  if (storage.file) write_file(*storage.file, out);
}

json bytes_tensor(std::uint64_t begin, std::uint64_t size_bytes) {
  return {{"dtype", "U8"}, {"shape", {size_bytes}}, {"data_offsets", {begin, begin + size_bytes}}};
}

}  // namespace

void ParkedState::write(Interpreter& from, capnp::MessageBuilder& message, Descriptor file,
                        std::uint64_t most_bytes) {
  if (from.has_peers() || from.collectives_.has_calls())
    throw Error(ErrorKind::kUnsupported, "it is in a group of peers");
  std::vector<std::pair<StorageId, const Storage*>> storages;
  for (std::size_t id = 1; id < from.storages_.end_id(); ++id) {
    if (const Storage* const storage = from.storages_.find(StorageId(id)))
      storages.emplace_back(StorageId(id), storage);
  }
  auto out = message.getRoot<Parked>();
  auto list = out.initStorages(storages.size());
  Causes causes;
  std::uint64_t values_bytes = 0;
  for (unsigned i = 0; i < list.size(); ++i) {
    const auto [id, storage] = storages[i];
    list[i].setId(std::uint32_t(id));
    write_storage(*storage, list[i]);
    if (storage->poison) causes[storage->poison->number] = storage->poison;
    values_bytes += saved_bytes(*storage);
  }
  out.setVersion(wire::PARKED_VERSION);
  out.setBackendState(net::as_data(from.backend_.describe_state()));
  out.setCodeBytes(from.code_bytes_);
  write_failures(from.failures_, std::move(causes), out.initFailures());
  write_decoder(from.decoder_, out.initDecoder());
  write_programs(from.programs_, out);

  const std::string session = net::flatten(message);
  const std::string header = store::header_in_body(json{
      {"session", bytes_tensor(0, session.size())},
      {"storages",
       bytes_tensor(session.size(), values_bytes)}}.dump());
  const store::Extent extent{header.size(), header.size() + session.size() + values_bytes};
  extent.check();
  if (extent.file_bytes() > most_bytes) {
    throw Error(ErrorKind::kFile, "it takes ", format_bytes(extent.file_bytes()),
                ", and its user's parked sessions may take only ", format_bytes(most_bytes),
                " more, by the limit --store");
  }
  reserve_disk(file, extent.file_bytes());
  EntryWriter writer(std::move(file), extent);
  writer.append(header);
  writer.append(session);
  for (const auto& [id, storage] : storages) {
    writer.append(saved_bytes(*storage), [&](std::uint64_t done_bytes, std::span<char> piece) {
      if (storage->buffer) return from.backend_.read(*storage->buffer, done_bytes, piece);
      if (const auto& draft = storage->file->draft) draft->read_back(done_bytes, piece);
    });
  }
  writer.finish();
}

void ParkedState::write_failures(const Failures& from, Causes causes,
                                 Parked::Failures::Builder out) {
  auto open = out.initOpen(from.open_.size());
  for (unsigned i = 0; const auto& [number, incident] : from.open_) {
    auto each = open[i++];
    each.setNumber(number);
    each.setThread(incident.thread);
    each.setPosition(incident.position);
    each.setCause(incident.cause->number);
    each.setSkippedUpdates(incident.skipped_updates);
    causes[incident.cause->number] = incident.cause;
  }
  auto numbered = out.initCauses(causes.size());
  for (unsigned i = 0; const auto& [number, cause] : causes)
    write_numbered(number, *cause, numbered[i++]);
  auto untold = out.initUntold(from.untold_.size());
  for (unsigned i = 0; const auto& [thread, error] : from.untold_)
    write_numbered(thread, error, untold[i++]);
  out.setLastIncident(from.last_number_);
  out.setLastTaken(from.last_taken_);
  out.setLastCause(from.last_cause_);
  out.setThread(from.thread_);
  out.setHolds(from.holds_);
}

ParkedState::Causes ParkedState::restore_failures(Parked::Failures::Reader in, Failures& into) {
  Causes causes = {{0, nullptr}};
  for (const auto cause : in.getCauses()) {
    causes[cause.getNumber()] =
        std::make_shared<NumberedError>(wire::read(cause.getFailure()), cause.getNumber());
  }
  for (const auto each : in.getOpen()) {
    into.open_[each.getNumber()] = {each.getNumber(), each.getThread(), each.getPosition(),
                                    causes.at(each.getCause()), each.getSkippedUpdates()};
  }
  for (const auto untold : in.getUntold())
    into.untold_.emplace(untold.getNumber(), wire::read(untold.getFailure()));
  into.last_number_ = in.getLastIncident();
  into.last_taken_ = in.getLastTaken();
  into.last_cause_ = in.getLastCause();
  into.holds_ = in.getHolds();
  into.enter_thread(in.getThread());
  return causes;
}

void ParkedState::write_decoder(const Decoder& from, Parked::Decoder::Builder out) {
  out.setIsRelative(from.ids_are_relative_);
  write_ids(from.last_ids_, out.initLastIds(from.last_ids_.size()));
  auto signatures = out.initSignatures(from.definitions_.size());
  for (unsigned i = 0; i < signatures.size(); ++i) {
    const Definition& definition = from.definitions_[i];
    signatures[i].setBytes(net::as_data(definition.signature.encode()));
    write_ids(definition.last_ids, signatures[i].initLastIds(definition.last_ids.size()));
  }
}

void ParkedState::restore_decoder(Parked::Decoder::Reader in, Decoder& into) {
  into.ids_are_relative_ = in.getIsRelative();
  read_ids(in.getLastIds(), into.last_ids_);
  for (const auto signature : in.getSignatures()) {
    into.define(net::as_view(signature.getBytes()));
    read_ids(signature.getLastIds(), into.definitions_.back().last_ids);
  }
}

void ParkedState::write_programs(const Programs& from, Parked::Builder out) {
  out.setReplaysDone(from.passes());
  out.setPassesDone(from.passes_before_pause_);
  auto list = out.initPrograms(from.defined_.size() + from.unfinished_.size());
  unsigned next = 0;
  for (const auto& [number, defined] : from.defined_) {
    auto each = list[next++];
    each.setNumber(number);
    each.setBytes(net::as_data(defined.program.bytes));
    each.setIsWhole(true);
    auto born_at = each.initBornAt(defined.program.bound.size());
    for (unsigned i = 0; i < born_at.size(); ++i) born_at.set(i, defined.program.bound[i].born_at);
  }
  for (const auto& [number, bytes] : from.unfinished_) {
    auto each = list[next++];
    each.setNumber(number);
    each.setBytes(net::as_data(bytes));
  }
}

void ParkedState::restore_programs(Interpreter& into) {
  Programs& programs = into.programs_;
  programs.passes_ = session().getReplaysDone();
  programs.passes_before_pause_ = session().getPassesDone();
  for (const auto each : session().getPrograms()) {
    std::string bytes(net::as_view(each.getBytes()));
    programs.size_bytes_ += bytes.size();
    if (!each.getIsWhole()) {
      programs.unfinished_[each.getNumber()] = std::move(bytes);
      continue;
    }
    Program& program =
        programs.defined_.try_emplace(each.getNumber(), std::move(bytes), into.device_count_)
            .first->second.program;
    for (unsigned i = 0; const std::uint64_t born_at : each.getBornAt())
      program.bound.at(i++).born_at = born_at;
  }
}

ParkedState::ParkedState(Descriptor file)
    : file_(std::move(file)), message_(read_message(), {.traversalLimitInWords = UINT64_MAX}) {
  if (session().getVersion() <= wire::PARKED_VERSION) return;
  throw Error(ErrorKind::kVersion, "a newer teletensor parked it; have the server upgraded again");
}

std::string ParkedState::read_message() {
  std::string bytes(file_.front().extent.header_bytes, '\0');
  file_.read(0, bytes);
  const std::uint64_t start = bytes.size();
  bytes.resize(json::parse(store::header_from_body(bytes)).at("session").at("shape").at(0));
  file_.read(start, bytes);
  values_position_ = start + bytes.size();
  return bytes;
}

void ParkedState::restore_tables(Interpreter& into) {
  const Causes causes = restore_failures(session().getFailures(), into.failures_);
  into.code_bytes_ = session().getCodeBytes();
  into.failures_.move_to(into.code_bytes_ + 1);
  restore_decoder(session().getDecoder(), into.decoder_);
  restore_programs(into);
  for (const auto each : session().getStorages()) {
    if (each.getId() >= kMaxStorages || each.getDevice() >= into.device_count_)
      throw Error(ErrorKind::kFormat, "it is damaged: a storage is out of range");
    Storage& storage = into.storages_.create(StorageId(each.getId()), DeviceId(each.getDevice()),
                                             each.getSizeBytes());
    storage.written = each.getIsWritten();
    storage.poison = causes.at(each.getPoison());
    storage.born_at = each.getBornAt();
    storage.held_in_incident = each.getHeldInIncident();
  }
}

// It takes all of the memory or none, so two sessions that are waking can't starve each other.
std::optional<std::string> ParkedState::allocate(Interpreter& into) {
  std::map<DeviceId, std::uint64_t> needs;
  std::vector<Storage*> storages;
  for (const auto each : session().getStorages()) {
    if (!each.getHasMemory()) continue;
    storages.push_back(&into.storages_.at(StorageId(each.getId())));
    needs[storages.back()->device] += storages.back()->size_bytes;
  }
  for (const auto [device, size_bytes] : needs) {
    const auto free_bytes = [&] { return into.storages_.quota().memory(device, 0).free_bytes; };
    while (size_bytes > free_bytes()) {
      if (!into.budget_.have_another_parked(device, size_bytes))
        return concat(format_bytes(size_bytes), " of memory, of which ", format_bytes(free_bytes()),
                      " are free for you");
    }
  }
  try {
    for (Storage* const storage : storages) {
      into.budget_.with_room(
          storage->device, storage->size_bytes, /*can_repeat=*/[] { return true; },
          [&] { into.storages_.provide_memory(*storage); });
    }
    return std::nullopt;
  } catch (const std::exception&) {
    if (current_error().kind() != ErrorKind::kOutOfMemory) throw;
  }
  for (Storage* const storage : storages) into.storages_.take_memory_back(*storage);
  into.budget_.trim();
  return "a little more memory than is free";
}

void ParkedState::restore_values(Interpreter& into) {
  std::uint64_t position = values_position_;
  for (const auto each : session().getStorages()) {
    Storage& storage = into.storages_.at(StorageId(each.getId()));
    if (storage.buffer) {
      copy_to_device(std::bind_front(&EntryReader::read, &file_), position, into.backend_,
                     {storage.buffer.get(), 0, storage.size_bytes});
    } else if (each.hasFile()) {
      reopen(each.getFile(), position, storage, into);
    }
    position += each.getSavedBytes();
  }
  into.backend_.restore_state(net::as_view(session().getBackendState()));
  into.budget_.publish();
}

// A file that is gone costs only what would have used it.
void ParkedState::reopen(Parked::File::Reader in, std::uint64_t position, Storage& storage,
                         Interpreter& into) {
  try {
    in.getIsDraft()
        ? into.files_.open_draft(storage, in.getName(), {in.getHeaderBytes(), in.getBodyBytes()},
                                 in.getResumes())
        : into.files_.open_entry(storage, in.getName());
    StoreFile& file = *storage.file;
    if (file.draft && !file.resumes) {
      file.draft->append(in.getPosition(), [&](std::uint64_t done_bytes, std::span<char> piece) {
        file_.read(position + done_bytes, piece);
      });
    }
    if (file.draft) file.draft->rewind(in.getPosition());
    const store::Front* const front = file.front();
    if (front != nullptr && fingerprint_of(*front) == net::as_view(in.getFingerprint())) return;
    throw Error(ErrorKind::kRuntime, store::in_quotes(file.name),
                " was replaced while this session was parked; open it again");
  } catch (const Error& error) {
    into.files_.close(storage);
    storage.poison = into.failures_.new_cause(error);
  }
}

}  // namespace teletensor::server
