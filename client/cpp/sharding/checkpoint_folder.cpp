#include "client/cpp/sharding/checkpoint_folder.h"

#include <charconv>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"
#include "shared/collective/roster.h"
#include "shared/files/safetensors_index.h"

namespace teletensor::detail {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kVersion = 1;
constexpr const char* kManifestName = "teletensor-checkpoint.json";
constexpr std::uint64_t kMaxManifestBytes = 1 << 16;
constexpr std::string_view kShardPrefix = "shard-";
constexpr std::size_t kIdDigits = 16;
// In the order of nn::Selection.
constexpr auto kSelections =
    std::to_array<std::string_view>({"all", "floats", "packed", "adapters"});

std::string id_of(const Manifest& manifest) {
  return concat(std::hex, std::setfill('0'), std::setw(kIdDigits), manifest.save);
}

std::optional<std::uint64_t> parse_id(std::string_view text) {
  std::uint64_t id = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), id, 16);
  return failure == std::errc() && end == text.data() + kIdDigits ? std::optional(id)
                                                                  : std::nullopt;
}

std::string shard_name(const Manifest& manifest, std::int64_t rank) {
  return concat(kShardPrefix, id_of(manifest), "-", rank, "-of-", manifest.world, ".safetensors");
}

// The save that a file of that name belongs to, if it is a shard.
std::optional<std::uint64_t> save_of(std::string_view name) {
  if (!name.starts_with(kShardPrefix) || !name.ends_with(".safetensors") ||
      name.find("-of-") == std::string_view::npos)
    return std::nullopt;
  return parse_id(name.substr(kShardPrefix.size()));
}

bool is_there(const fs::path& path) {
  std::error_code failure;
  return fs::exists(path, failure) || failure;  // Opening it then says what is wrong.
}

Manifest read_manifest(const fs::path& folder) {
  InputFile file(folder / kManifestName, "a checkpoint's manifest");
  if (file.remaining_bytes() > kMaxManifestBytes) throw file.malformed("it is too long");
  try {
    const json fields = json::parse(file.read(file.remaining_bytes(), "it"));
    if (const auto version = fields.at("version").get<std::int64_t>(); version != kVersion)
      throw file.malformed("it has version ", version, ", which needs a newer teletensor");
    const std::optional<std::uint64_t> save = parse_id(fields.at("save").get<std::string>());
    const auto world = fields.at("world").get<std::int64_t>();
    const auto* const selection =
        std::ranges::find(kSelections, fields.at("parameters").get<std::string>());
    if (!save || world < 1 || std::cmp_greater(world, collective::kMaxPeers) ||
        selection == kSelections.end())
      throw file.malformed("its save, world or parameters is not valid");
    return {*save, world, nn::Selection(selection - kSelections.begin()),
            fields.at("optimizer").get<bool>()};
  } catch (const json::exception& error) {
    throw file.malformed("it is damaged: ", printable(error.what()));
  }
}

template <class... Parts>
Error unsaved(const fs::path& folder, const Parts&... why) {
  return Error(ErrorKind::kFile, "can't save a checkpoint in '", printable(folder.native()),
               "': ", why...);
}

}  // namespace

void prepare_folder(const fs::path& folder, const Manifest& manifest) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure) throw unsaved(folder, failure.message(), "; name a folder that you can write to");
  if (!is_there(folder / kManifestName)) return;
  const nn::Selection old = read_manifest(folder).parameters;
  if (old == manifest.parameters || manifest.parameters == nn::Selection::kAll) return;
  throw unsaved(folder, "the one there has the parameters '", kSelections.at(std::size_t(old)),
                "', which '", kSelections.at(std::size_t(manifest.parameters)),
                "' would replace; use another folder");
}

void write_shard(const fs::path& folder, const Manifest& manifest, std::int64_t rank,
                 const std::map<std::string, Piece>& pieces) {
  TensorsByName tensors;
  Metadata metadata = {{"save", id_of(manifest)}, {"rank", std::to_string(rank)}};
  for (const auto& [name, piece] : pieces) {
    tensors[name] = piece.values;
    metadata["place:" + name] =
        json{{"shape", piece.place.shape}, {"start", piece.place.start}}.dump();
  }
  save_safetensors(folder / shard_name(manifest, rank), tensors, metadata);
}

void discard_shard(const fs::path& folder, const Manifest& manifest, std::int64_t rank) {
  std::error_code ignored;
  fs::remove(folder / shard_name(manifest, rank), ignored);
}

void commit_save(const fs::path& folder, const Manifest& manifest) {
  for (std::int64_t rank = 0; rank < manifest.world; ++rank) {
    if (is_there(folder / shard_name(manifest, rank))) continue;
    throw unsaved(folder, "rank 0 can't see the shard of rank ", rank,
                  "; all ranks must name the same folder, on one file system");
  }
  const json fields = {{"version", kVersion},
                       {"save", id_of(manifest)},
                       {"world", manifest.world},
                       {"parameters", kSelections.at(std::size_t(manifest.parameters))},
                       {"optimizer", manifest.optimizer}};
  Replacement file(folder / kManifestName);
  file.write(fields.dump(2) + "\n");
  file.commit();
  // What can't be removed now, the next save will try again.
  std::error_code ignored;
  for (fs::directory_iterator entry(folder, ignored); entry != fs::directory_iterator();
       entry.increment(ignored)) {
    const std::optional<std::uint64_t> save = save_of(entry->path().filename().native());
    if (save && *save != manifest.save) fs::remove(entry->path(), ignored);
  }
}

CheckpointReader::CheckpointReader(fs::path folder, std::int64_t rank)
    : folder_(std::move(folder)), rank_(rank) {
  std::error_code ignored;
  if (!fs::is_directory(folder_, ignored))
    throw refusal(ErrorKind::kFile, "there is no such folder; name the one that was saved to");
  if (!is_there(folder_ / kManifestName))
    throw refusal(ErrorKind::kFile, "it has no ", kManifestName, ", so no save there has finished");
  manifest_ = read_manifest(folder_);
  for (std::int64_t each = 0; each < manifest_.world; ++each) add_shard(each);
}

void CheckpointReader::add_shard(std::int64_t rank) {
  const std::string name = shard_name(manifest_, rank);
  if (!is_there(folder_ / name)) {
    throw refusal(ErrorKind::kFile, "the shard of rank ", rank, ", ", name,
                  ", is missing; copy the whole folder");
  }
  InputFile file(folder_ / name, "a checkpoint's shard");
  SafetensorsIndex index(file);
  if (index.metadata["save"] != id_of(manifest_) ||
      index.metadata["rank"] != std::to_string(rank)) {
    throw refusal(ErrorKind::kFormat, name,
                  " holds the shard of another save or rank; restore the file of that name");
  }
  for (const SafetensorsIndex::Entry& entry : index.entries) {
    try {
      const json fields = json::parse(index.metadata["place:" + entry.name]);
      const Place place{fields.at("shape").get<Shape>(), fields.at("start").get<std::int64_t>(),
                        count_elements(entry.layout.sizes())};
      ops::require(place.start >= 0 && place.count <= count_elements(place.shape) - place.start,
                   "it lies outside its shape");
      runs_[entry.name].push_back(
          {rank, place, entry.layout.dtype(), file.position() + entry.begin});
    } catch (const std::exception& error) {
      throw file.malformed("the place of '", printable(entry.name),
                           "' is damaged: ", printable(error.what()));
    }
  }
}

const CheckpointReader::Run& CheckpointReader::run_with(const std::string& name,
                                                        std::int64_t element) const {
  const Run* best = nullptr;
  for (const Run& run : runs_.at(name)) {
    const bool has = element >= run.place.start && element - run.place.start < run.place.count;
    if (has && (best == nullptr || run.rank == rank_)) best = &run;
  }
  if (best != nullptr) return *best;
  throw refusal(ErrorKind::kFormat, "no shard has element ", element, " of '", printable(name),
                "'; was it saved with only some of the ranks? For a mesh, save with mesh.all");
}

Tensor CheckpointReader::read(const std::string& name, const Place& place, std::int64_t length,
                              DType dtype, const Device& device) const {
  if (!runs_.contains(name)) {
    throw refusal(
        ErrorKind::kValue, "it has no '", printable(name), "'",
        manifest_.parameters == nn::Selection::kAll
            ? ""
            : concat("; it has only the ", kSelections.at(std::size_t(manifest_.parameters)),
                     ", so select those in the options"));
  }
  for (const Run& run : runs_.at(name)) {
    if (run.place.shape == place.shape && run.dtype == dtype) continue;
    throw refusal(ErrorKind::kValue, "the shard of rank ", run.rank, " has '", printable(name),
                  "' as ", run.dtype, Listed{run.place.shape}, ", but the module's is ", dtype,
                  Listed{place.shape});
  }
  Tensor values = allocate(device, dtype, {length});
  const std::int64_t item_bytes = info(dtype).size_bytes;
  std::int64_t next = place.start;
  const std::int64_t end = place.start + place.count;
  write_pieces(values, [&](std::span<char> room) {
    while (!room.empty() && next < end) {
      const Run& run = run_with(name, next);
      const std::int64_t count = std::min(
          {std::ssize(room) / item_bytes, end - next, run.place.start + run.place.count - next});
      InputFile file(folder_ / shard_name(manifest_, run.rank), "a checkpoint's shard");
      file.skip(run.position + ((next - run.place.start) * item_bytes), "a tensor");
      file.read(room.first(count * item_bytes), "a tensor");
      room = room.subspan(count * item_bytes);
      next += count;
    }
    std::ranges::fill(room, 0);
  });
  return values;
}

}  // namespace teletensor::detail
