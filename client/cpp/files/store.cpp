#include "teletensor/store.h"

#include <nlohmann/json.hpp>

#include "client/cpp/files/safetensors_header.h"
#include "client/cpp/files/stored_tensors.h"
#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"

namespace teletensor {

using namespace detail;

namespace {

using nlohmann::json;

// A JSON object from further names to the file's. PyTorch's entries have it too.
constexpr const char* kTiesKey = "teletensor.ties";

std::shared_ptr<client::Connection> server_of(const Device& device) {
  const DeviceState& state = *Internals::state(device);
  require(state.kind == DeviceKind::kRemote, "store", "only a server has one, and ", state.name,
          " is not a Remote device; use save_safetensors and load_safetensors there");
  check_limits();
  return connection_of(state);
}

bool is_on(const Tensor& tensor, const std::shared_ptr<client::Connection>& session) {
  const DeviceState& device = *state_of(tensor).storage->device;
  return device.kind == DeviceKind::kRemote && connection_of(device).get() == session.get();
}

// teletensor's own keys describe one entry, and must not be carried into another.
Metadata without_own_keys(Metadata metadata) {
  std::erase_if(metadata, [](const auto& pair) { return pair.first.starts_with("teletensor."); });
  return metadata;
}

// Takes all but the first name of each view out of `tensors`.
Metadata untie(TensorsByName& tensors) {
  std::map<std::tuple<const void*, std::int64_t, DType, Shape, Shape>, std::string> first_names;
  Metadata ties;
  std::erase_if(tensors, [&](const auto& named) {
    const TensorState& state = state_of(named.second);
    const auto [first, is_new] = first_names.try_emplace(
        {state.storage.get(), state.offset, state.dtype, state.shape, state.strides}, named.first);
    if (!is_new) ties[named.first] = first->second;
    return !is_new;
  });
  return ties;
}

}  // namespace

StoredTensors::StoredTensors(std::string_view name, const Device& server)
    : connection_(server_of(server)),
      entry_(connection_->stream(), Internals::state(server)->id, name),
      index_(entry_.header(), [&](const std::string& why) {
        return Error(ErrorKind::kFormat, "can't load ", store::in_quotes(name), ": ", why);
      }) {
  if (index_.data_bytes() == entry_.data_bytes()) return;
  throw Error(ErrorKind::kFormat, "can't load ", store::in_quotes(name),
              ": it is not as long as its header says");
}

void StoredTensors::copy_to(const Tensor& to, std::uint64_t offset) const {
  if (is_on(to, connection_)) {
    const Region region = region_of(to);
    return entry_.load(offset, id_of(region.buffer), region.offset_bytes, region.size_bytes);
  }
  write_pieces(to, [&](std::span<char> room) {
    entry_.read(offset, room);
    offset += room.size();
  });
}

void store::save(std::string_view name, const TensorsByName& tensors, const Device& device,
                 const Metadata& metadata) {
  TensorsByName distinct = tensors;
  Metadata all = without_own_keys(metadata);
  if (const Metadata ties = untie(distinct); !ties.empty())
    all[kTiesKey] = json(ties).dump(-1, ' ', false, json::error_handler_t::replace);
  save_untied(name, distinct, device, all);
}

void detail::save_untied(std::string_view name, const TensorsByName& tensors, const Device& device,
                         const Metadata& metadata) {
  const std::shared_ptr<client::Connection> session = server_of(device);
  const SafetensorsPlan plan("store::save", tensors, metadata);
  client::StoreDraft draft(session->stream(), name, plan.header, plan.data_bytes);
  for (const auto& [key, tensor] : plan.ordered) {
    if (!is_on(tensor, session)) {
      read_pieces(tensor, [&](std::string_view piece) { draft.append(piece); });
      continue;
    }
    const Tensor contiguous = tensor.detach().contiguous();
    const Region region = region_of(contiguous);
    draft.append(id_of(region.buffer), region.offset_bytes, region.size_bytes);
  }
  draft.finish();
}

TensorsByName store::load(std::string_view name, const Device& device, Metadata* metadata) {
  const StoredTensors stored(name, device);
  TensorsByName tensors;
  for (const auto& [key, layout, begin] : stored.index().entries) {
    const Tensor& tensor = tensors[key] = allocate(device, layout.dtype(), layout.sizes());
    stored.copy_to(tensor, begin);
  }
  device.synchronize();
  Metadata own = stored.index().metadata;
  try {
    for (const auto& [alias, key] :
         json::parse(own.try_emplace(kTiesKey, "{}").first->second).get<Metadata>())
      tensors.try_emplace(alias, tensors.at(key));
  } catch (const std::exception&) {
    throw Error(ErrorKind::kFormat, "can't load ", in_quotes(name), ": its ties are malformed");
  }
  if (metadata != nullptr) *metadata = without_own_keys(std::move(own));
  return tensors;
}

std::vector<store::EntryInfo> store::list(const Device& device) {
  std::vector<EntryInfo> entries;
  for (const auto& item : client::list_store(server_of(device)->stream()).items) {
    if (!item.is_unfinished)
      entries.push_back(
          {item.name, item.size_bytes, std::chrono::system_clock::from_time_t(item.saved_at)});
  }
  return entries;
}

void store::remove(std::string_view name, const Device& device) {
  client::remove_from_store(server_of(device)->stream(), name);
}

std::string store::pull(std::string_view repository, const Device& device,
                        const PullOptions& options) {
  return client::pull_to_store(server_of(device)->stream(),
                               {std::string(repository), options.revision, options.token},
                               [&](std::uint64_t done_bytes, std::uint64_t total_bytes) {
                                 if (options.progress) options.progress(done_bytes, total_bytes);
                               });
}

std::string store::detach(const Device& device) {
  const std::shared_ptr<client::Connection> session = server_of(device);
  session->stream().detach();
  return session->welcome().id;
}

}  // namespace teletensor
