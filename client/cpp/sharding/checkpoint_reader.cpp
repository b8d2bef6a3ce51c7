#include "client/cpp/sharding/checkpoint_reader.h"

#include <nlohmann/json.hpp>

#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"

namespace teletensor::detail {

using nlohmann::json;

std::string encode_place(const Place& place) {
  return json{{"shape", place.shape}, {"start", place.start}}.dump();
}

CheckpointReader::CheckpointReader(Shelf& shelf, const Manifest& manifest, std::int64_t rank)
    : shelf_(shelf), manifest_(manifest), rank_(rank) {
  const std::vector<std::string> names = shelf_.list();
  for (std::int64_t each = 0; each < manifest_.world; ++each) {
    const std::string name = manifest_.shard_name(each);
    if (std::ranges::count(names, name) > 0) {
      add_shard(each);
    } else if (shelf_.is_shared()) {
      throw refusal(ErrorKind::kFile, "the shard of rank ", each, ", ", name,
                    ", is missing; copy the whole folder");
    } else {
      missing_.push_back(name);
    }
  }
}

void CheckpointReader::add_shard(std::int64_t rank) {
  const std::string name = manifest_.shard_name(rank);
  const SafetensorsIndex& index = (shards_[rank] = shelf_.open(name))->index();
  Metadata metadata = index.metadata;
  if (metadata["save"] != manifest_.id() || metadata["rank"] != std::to_string(rank)) {
    throw refusal(ErrorKind::kFormat, name,
                  " holds the shard of another save or rank; restore the file of that name");
  }
  for (const SafetensorsIndex::Entry& entry : index.entries) {
    try {
      const json fields = json::parse(metadata["place:" + entry.name]);
      const Place place{fields.at("shape").get<Shape>(), fields.at("start").get<std::int64_t>(),
                        count_elements(entry.layout.sizes())};
      ops::require(place.start >= 0 && place.count <= count_elements(place.shape) - place.start,
                   "it lies outside its shape");
      runs_[entry.name].push_back({rank, place, entry.layout.dtype(), std::uint64_t(entry.begin)});
    } catch (const std::exception& error) {
      throw refusal(ErrorKind::kFormat, "in ", name, ", the place of '", printable(entry.name),
                    "' is damaged: ", printable(error.what()));
    }
  }
}

Error CheckpointReader::elsewhere(const std::string& name) const {
  return refusal(ErrorKind::kFile, "this rank needs parts of '", printable(name),
                 "' that its server lacks, with ", missing_.size(), " shards such as ",
                 missing_.front(),
                 "; load with the ranks on the servers that saved them, or copy the shards with "
                 "`teletensor store get` and `put`");
}

const CheckpointReader::Run& CheckpointReader::run_with(const std::string& name,
                                                        std::int64_t element) const {
  const Run* best = nullptr;
  for (const Run& run : runs_.at(name)) {
    const bool has = element >= run.place.start && element - run.place.start < run.place.count;
    if (has && (best == nullptr || run.rank == rank_)) best = &run;
  }
  if (best != nullptr) return *best;
  if (!missing_.empty()) throw elsewhere(name);
  throw refusal(ErrorKind::kFormat, "no shard has element ", element, " of '", printable(name),
                "'; was it saved with only some of the ranks? For a mesh, save with mesh.all");
}

Tensor CheckpointReader::read(const std::string& name, const Place& place, std::int64_t length,
                              DType dtype, const Device& device) const {
  if (!runs_.contains(name)) {
    if (shards_.empty()) throw elsewhere(name);
    throw refusal(ErrorKind::kValue, "it has no '", printable(name), "'",
                  manifest_.parameters == nn::Selection::kAll
                      ? ""
                      : concat("; it has only the ", manifest_.describe_parameters(),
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
  for (std::int64_t done = 0; done < place.count;) {
    const std::int64_t next = place.start + done;
    const Run& run = run_with(name, next);
    const std::int64_t count =
        std::min(place.count - done, run.place.start + run.place.count - next);
    shards_.at(run.rank)->copy_to(values[Slice(done, done + count)],
                                  run.offset + ((next - run.place.start) * item_bytes));
    done += count;
  }
  if (length > place.count) {
    write_pieces(values[Slice(place.count, length)],
                 [](std::span<char> room) { std::ranges::fill(room, 0); });
  }
  return values;
}

}  // namespace teletensor::detail
